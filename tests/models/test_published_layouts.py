"""Checkpoints whose tensors are named or shaped otherwise than transformers runs them."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.loading import assert_same_scores
from tests.support.models import logits_of, open_runner, open_unquantised, save_tiny_model, tiny_config
from warmchat.models.checkpoint import Checkpoint

WEIGHTS, TABLE = "model.safetensors", "model.layers.0.ple.ple_embedding.ngram_embedding"
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
MUSE_TOWER = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / WEIGHTS)), folder / WEIGHTS, {"format": "pt"})


def save_image_model(folder, family, tower, **outer):
    config = AutoConfig.for_model(
        family, text_config=tiny_config(f"{family}_text").to_dict(), vision_config=tower, **outer
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.1) if parameter.ndim > 1 else parameter.add_(torch.randn_like(parameter) * 0.2)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("family", "tower", "outer"),
    [
        ("muse_glimmer", MUSE_TOWER, {"out_hidden_size": 128, "projector_hidden_size": 32}),
        ("qwen3_vl", QWEN_TOWER | {"deepstack_visual_indexes": [0]}, {"tie_word_embeddings": True}),
        ("qwen4_moe", QWEN_TOWER, {}),
    ],
)
def test_the_text_model_equals_the_whole_model_on_the_fused_runner_and_on_transformers(tmp_path, family, tower, outer):
    model = save_image_model(tmp_path, family, tower, **outer)
    assert_same_scores(open_unquantised(tmp_path), model, 0.02)
    assert_same_scores(open_runner(tmp_path, "float32"), model, 2e-3)


def test_experts_that_are_stored_as_inputs_by_outputs(tmp_path):
    model = save_image_model(tmp_path, "qwen3_vl_moe", QWEN_TOWER)
    weights = model.state_dict()
    transposed = {name: each.mT.contiguous() for name, each in weights.items() if ".experts." in name}
    edit_tensors(tmp_path, lambda stored: stored | transposed)
    assert_same_scores(open_unquantised(tmp_path), model, 0.02)
    assert_same_scores(open_runner(tmp_path, "float32"), model, 2e-3)


@pytest.mark.parametrize(("family", "stored_name"), [("lfm3", "self_attn.gate_proj"), ("lfm2_moe", "experts.0.w1")])
def test_the_tiny_models_are_saved_under_the_published_names(tmp_path, family, stored_name):
    """So the comparisons with transformers cover reading those."""
    save_tiny_model(tmp_path, family)
    assert any(stored_name in name for name in load_file(tmp_path / WEIGHTS))


def test_an_n_gram_table_is_read_from_its_shards_and_is_not_copied(tmp_path):
    model = save_tiny_model(tmp_path, "qwen4_moe_text", ngram_vocab_size_base=100_000)
    table = model.get_submodule(TABLE).weight.detach()
    rows = np.array([0, len(table) // 4 - 1, len(table) // 4, len(table) - 1, 7, 7])
    assert f"{TABLE}.shard_3.weight" in load_file(tmp_path / WEIGHTS)
    assert (Checkpoint("tiny", tmp_path).open_table(f"{TABLE}.weight")(rows) == table[rows].numpy()).all()
    open_runner(tmp_path, "int8")
    assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*")) < table.numel()


def test_an_n_gram_table_in_fp8_is_scaled(tmp_path):
    def in_fp8(stored, scale=2.0**-7):
        shards = {name: (each / scale).to(torch.float8_e4m3fn) for name, each in stored.items() if "shard_" in name}
        scales = {name.partition("shard_")[0] + "weight_scale": torch.tensor([scale]) for name in shards}
        return shards, scales, {name: each.float() * scale for name, each in shards.items()}

    for folder in ("fp8", "widened"):
        save_tiny_model(tmp_path / folder, "qwen4_moe_text")
    shards, scales, widened = in_fp8(load_file(tmp_path / "fp8" / WEIGHTS))
    edit_tensors(tmp_path / "fp8", lambda stored: stored | shards | scales)
    edit_tensors(tmp_path / "widened", lambda stored: stored | widened)
    ours, expected = (
        logits_of(open_runner(tmp_path / each, "int8"), list(range(10, 60))) for each in ("fp8", "widened")
    )
    assert (ours == expected).all()
