"""Draft heads on the fused runner, with transformers' candidate generators as the oracle."""

import numpy as np
import pytest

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
from tests.support.head_drafts import DRAFTED, TOKENS, assistant_drafts, greedy_drafts, mtp_drafts
from tests.support.loading import find
from tests.support.models import VOCABULARY, open_as_stored, save_tiny_model
from warmchat.cache.types import StatePlan
from warmchat.models.draft_heads.find import own_head
from warmchat.runners.cpu.loading import add_draft_head
from warmchat.runners.interface import HeadInput, Segment
from warmchat.runners.probe import relative_errors

LENGTHS = (3, 70, 300)


def open_with_head(path, has_int8_kv=False):
    checkpoint = find(path)
    runner = open_as_stored(checkpoint, has_int8_kv=has_int8_kv)
    head = add_draft_head(
        runner, own_head(checkpoint, lambda *_: None), checkpoint.folder / "cache", lambda *_: None, "stored"
    )
    runner.open_cache(2048 * runner.token_bytes + 8 * runner.state_bytes)
    return runner, head


def our_drafts(path, chunk=256):
    return greedy_drafts(*open_with_head(path), LENGTHS, chunk)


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


@pytest.mark.parametrize("kind", ["prediction layer", "assistant"])
def test_a_head_drafts_much_the_same_from_int8_pages(tmp_path, kind):
    if kind == "assistant":
        model = save_tiny_model(tmp_path / "tiny", "gemma4_text", num_global_key_value_heads=2)
        save_assistant(tmp_path / "tiny-assistant", model.config)
    else:
        save_with_mtp(tmp_path / "tiny")
    drafts = (greedy_drafts(*open_with_head(tmp_path / "tiny", each), LENGTHS, 256) for each in (True, False))
    assert 0 < np.median(relative_errors(*map(np.concatenate, drafts))) < 0.03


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
