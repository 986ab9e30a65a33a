"""A GGUF's metadata gives the model that it was made from."""

import numpy as np
import pytest
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.support.gguf_files import save_tiny_gguf, sizes_of, tokenizer_metadata, write_gguf
from tests.support.loading import assert_same_scores, find
from tests.support.models import LONG_ROPE, YARN, logits_of, open_runner, tiny_config
from tests.support.tokenizers import byte_level
from warmchat.runners.probe import relative_errors

TOKENS = list(range(10, 110))
WINDOW = {"attention.sliding_window": 16}
YARN_KEYS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 32}
GEMMA = {"query_pre_attn_scalar": 32}  # a file implies its head size


def llama3_divisors(head_size):
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](tiny_config("llama", head_dim=head_size), "cpu")
    return (1e4 ** -(torch.arange(0, head_size, 2) / head_size) / scaled).numpy()


# The family, its architecture in llama.cpp, and what else `save_tiny_gguf` needs.
FAMILIES = {
    "llama": ("llama", {"tensors": {"rope_freqs.weight": llama3_divisors(32)}}),
    "llama biased": ("llama", {}),
    "qwen2": ("qwen2", {"config": {"use_sliding_window": False}}),
    "qwen3": ("qwen3", {}),
    "ministral3": (
        "mistral3",
        {"config": {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}},
         "metadata": YARN_KEYS | {"attention.temperature_scale": 0.1}},
    ),
    "smollm3": (
        "smollm3",
        {"config": {"num_hidden_layers": 4, "no_rope_layers": None, "layer_types": None, "use_sliding_window": False},
         "metadata": {"rope.freq_base": 2e6}},
    ),
    "granite": (
        "granite",
        {"metadata": {"embedding_scale": 3.0, "residual_scale": 0.4, "logit_scale": 2.0, "attention.scale": 0.1}},
    ),
    "gemma2": (
        "gemma2",
        {"config": GEMMA, "metadata": WINDOW | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}},
    ),
    "gemma3_text": (
        "gemma3",
        {"config": GEMMA,
         "metadata": WINDOW | {"attention.sliding_window_pattern": 2, "rope.freq_base": 1e6,
                               "rope.scaling.factor": 8.0}},
    ),
    "phi3": ("phi3", {"metadata": {"attention.sliding_window": 20}}),
    "phi3 with LongRoPE": (
        "phi3",
        {"metadata": {"rope.scaling.original_context_length": 32, "rope.scaling.attn_factor": 2**0.5},
         "tensors": {f"rope_factors_{each}.weight": np.float32(LONG_ROPE[f"{each}_factor"])
                     for each in ("long", "short")}},
    ),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo2", {"metadata": WINDOW | YARN_KEYS | {"attention.sliding_window_pattern": [True, False]}}),
}  # fmt: skip


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_of_the_fused_runner_gives_its_originals_logits(tmp_path, family):
    architecture, options = FAMILIES[family]
    model = save_tiny_gguf(path := tmp_path / "files/tiny.gguf", family, architecture, **options)
    runner = open_runner(path)
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS])).logits[0].numpy()
    assert runner.name == "fused"
    assert relative_errors(logits_of(runner, TOKENS), expected).max() < 0.005


def test_a_family_that_the_fused_runner_lacks_runs_on_transformers(tmp_path):
    metadata = {"attention.layer_norm_epsilon": 1e-5, "vocab_size": 340}
    path = tmp_path / "files/tiny.gguf"
    model = save_tiny_gguf(path, "starcoder2", "starcoder2", kinds=["Q8_0", "Q4_0"], metadata=metadata)
    runner = open_runner(path, "float32")
    assert runner.name == "packed"
    assert_same_scores(runner, model)


def test_a_buffer_in_a_file_that_transformers_maps_is_loaded(tmp_path):
    """MiniMax-M2 holds its router's bias in a buffer, and not in a parameter."""
    bias = np.float32([0.1, 0.2, 0.3, 0.4])
    config = tiny_config("llama", head_dim=32)
    metadata = sizes_of(config) | tokenizer_metadata(byte_level()) | {"expert_count": 4, "expert_used_count": 2}
    tensors = {"token_embd.weight": np.ones((340, 128), np.float32), "blk.0.exp_probs_b.bias": bias}
    checkpoint = find(write_gguf(tmp_path / "tiny.gguf", "minimax-m2", metadata, tensors))
    assert (checkpoint.tensor("model.layers.0.mlp.e_score_correction_bias").numpy() == bias).all()
