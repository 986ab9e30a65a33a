"""Draft heads on the fused runner, with transformers' candidate generators as the oracle."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.generation.candidate_generator import (
    MTPCandidateGenerator,
    SinglePositionMultiTokenCandidateGenerator,
)

from tests.support.draft_heads import (
    CLUSTERED,
    MTP_LAYERS,
    add_mtp,
    mtp_for_gguf,
    save_assistant,
    save_with_mtp,
    write_assistant_gguf,
)
from tests.support.gguf_hybrids import save_hybrid
from tests.support.loading import find
from tests.support.models import VOCABULARY, open_as_stored, save_tiny_model
from warmchat.cache.types import StatePlan
from warmchat.models.draft_heads.find import own_head
from warmchat.runners.cpu.loading import add_draft_head
from warmchat.runners.interface import HeadInput, Segment
from warmchat.runners.probe import relative_errors

TOKENS = random.Random(0).choices(range(4, VOCABULARY), k=300)  # more than a block of attention, and many windows
LENGTHS = (3, 70, 300)
DRAFTED = 3


def open_with_head(path):
    checkpoint = find(path)
    runner = open_as_stored(checkpoint)
    head = add_draft_head(
        runner, own_head(checkpoint, lambda *_: None), checkpoint.folder / "cache", lambda *_: None, "stored"
    )
    runner.open_cache(2048 * runner.token_bytes + 8 * runner.state_bytes)
    return runner, head


def our_drafts(path, chunk=256):
    """The logits of each greedy draft token, for all the LENGTHS in one batch. The newest token has no KV yet."""
    (runner, head), batch, rows = open_with_head(path), [], []
    for slot, length in enumerate(LENGTHS):
        pages = range(10 * slot, 10 * slot + 10)
        for start in range(0, length - 1, chunk):
            end = min(start + chunk, length - 1)
            states = StatePlan(slot, {end: slot})
            output = runner.submit([Segment(TOKENS[start:end], start, pages, int(end == length - 1), states=states)])
        batch.append(HeadInput(TOKENS[length - 1], output.hidden[0], length - 1, 0, pages, 0))
    for count in range(1, DRAFTED + 1):
        logits, hidden = head.step(batch, 1 << 20)
        batch = [
            x._replace(token=int(row.argmax()), hidden=h, drafted=count)
            for x, row, h in zip(batch, logits, hidden, strict=True)
        ]
        rows.append(logits)
    return np.stack(rows, axis=1)


@torch.no_grad()
def mtp_drafts(folder, length):
    """transformers drafts one token for each layer, so its layer is then given its own output."""
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    generator, ids = MTPCandidateGenerator(model, GenerationConfig(), {}), torch.tensor([TOKENS[:length]])
    own_hidden, rows = [], []
    generator.mtp_model.layers[0].register_forward_hook(lambda *given: own_hidden.append(given[-1][:, -1:]))
    outputs = model(ids[:, :-1], output_hidden_states=True, use_cache=False)
    for _ in range(DRAFTED):
        ids, logits = generator.get_candidates(
            ids, {"position_ids": torch.arange(ids.shape[1])[None]}, outputs, False, 0
        )
        outputs = replace(outputs, hidden_states=own_hidden[-1:])
        rows.append(logits[0, 0])
    return torch.stack(rows).numpy()


@torch.no_grad()
def assistant_drafts(model, assistant, length):
    assistant.generation_config.num_assistant_tokens, ids = DRAFTED, torch.tensor([TOKENS[:length]])
    config = GenerationConfig(max_length=1000)
    generator = SinglePositionMultiTokenCandidateGenerator(assistant, model.get_input_embeddings(), config)
    outputs = model(ids[:, :-1], use_cache=False, **generator.model_kwargs_overrides)
    return generator.get_candidates(ids, {}, outputs, False, 0)[1][0].numpy()


def assert_same_drafts(ours, expected, has_experts=False):
    """Rounding the KV turns a close choice of experts now and then, which later positions show."""
    ours, expected = (np.concatenate(each) for each in (ours, expected))
    assert (ours.argmax(1) == expected.argmax(1)).all()
    assert relative_errors(ours, expected).max() < (0.03 if has_experts else 0.005)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"])
def test_a_prediction_layer_drafts_as_transformers_does_however_the_prompt_was_chunked(tmp_path, family):
    ours = our_drafts(save_with_mtp(tmp_path, family))
    assert_same_drafts(ours, [mtp_drafts(tmp_path, length) for length in LENGTHS], family != "qwen3_5_text")
    assert (our_drafts(tmp_path, chunk=1) == ours).all()


@pytest.mark.parametrize("is_separate", [False, True])
def test_a_prediction_layer_is_read_from_the_models_gguf_or_from_one_beside_it(tmp_path, is_separate):
    def with_head(tensors):
        kept = {name: each for name, each in tensors.items() if not (is_separate and name.startswith("blk."))}
        return kept | mtp_for_gguf(add_mtp(tmp_path / "source"), "qwen35", 3)

    path = tmp_path / "files/tiny-F32.gguf"
    if is_separate:
        save_hybrid(path, "qwen3_5_text", config=MTP_LAYERS)
    metadata, holder = {"block_count": 4, "nextn_predict_layers": 1}, "mtp-tiny-Q8_0.gguf" if is_separate else path.name
    save_hybrid(path.with_name(holder), "qwen3_5_text", with_head, metadata=metadata, config=MTP_LAYERS)
    assert_same_drafts(our_drafts(path), [mtp_drafts(tmp_path / "source", length) for length in LENGTHS])


@pytest.mark.parametrize("family", ["gemma4_text", "gemma4_text with experts"])
def test_an_assistant_drafts_as_transformers_does(tmp_path, family):
    model = save_tiny_model(tmp_path / "tiny", family, num_global_key_value_heads=2)
    assistant = save_assistant(tmp_path / "tiny-assistant", model.config)
    expected = [assistant_drafts(model, assistant, length) for length in LENGTHS]
    assert_same_drafts(our_drafts(tmp_path / "tiny"), expected, "experts" in family)


def test_an_assistant_with_centroids_gives_logits_to_the_best_clusters_alone(tmp_path):
    model = save_tiny_model(tmp_path / "tiny", "gemma4_text", vocab_size=384, vocab_size_per_layer_input=384)
    assistant = save_assistant(tmp_path / "tiny-assistant", model.config, **CLUSTERED)
    ours = our_drafts(tmp_path / "tiny")
    expected = np.stack([assistant_drafts(model, assistant, length) for length in LENGTHS])
    is_masked = expected == expected.min(-1, keepdims=True)
    assert (np.isinf(ours) == is_masked).all() and (is_masked.sum(-1) == 256).all()
    assert_same_drafts(ours[~is_masked].reshape(3, DRAFTED, -1), expected[~is_masked].reshape(3, DRAFTED, -1))


def test_an_assistant_is_read_from_a_gguf_beside_the_models(tmp_path):
    model = save_hybrid(path := tmp_path / "files/tiny-F32.gguf", "gemma4_text")
    assistant = save_assistant(tmp_path / "assistant", model.config)
    write_assistant_gguf(path.with_name("mtp-tiny.gguf"), assistant)
    assert_same_drafts(our_drafts(path), [assistant_drafts(model, assistant, length) for length in LENGTHS])


def test_a_prediction_layer_can_leave_out_the_tokens_with_high_ids(tmp_path):
    runner, head = open_with_head(save_with_mtp(tmp_path))
    output = runner.submit([Segment(TOKENS[:9], 0, [0], states=StatePlan(0, {}))])
    whole, cut = (head.step([HeadInput(5, output.hidden[0], 9, 0, [0], 0)], wanted)[0] for wanted in (1000, 100))
    assert whole.shape == (1, VOCABULARY) and np.array_equal(cut, whole[:, :100])
