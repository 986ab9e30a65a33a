"""Each setting of a file is read, known to change nothing, or refused by name."""

import math

import pytest

from tests.support.gguf_files import assert_same_logits, save_tiny_gguf
from tests.support.gguf_hybrids import GRANITE, MAMBA, save_hybrid
from tests.support.loading import find
from tests.support.models import YARN
from warmchat.errors import StartupError

YARN_KEYS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 32}
STARCODER = {"attention.layer_norm_epsilon": 1e-5, "vocab_size": 340}


@pytest.mark.parametrize(
    ("family", "architecture", "key", "value"),
    [
        ("llama biased", "llama", "attention.new_idea", 1),
        ("llama biased", "llama", "logit_scale", 2.0),
        ("llama biased", "llama", "attention.rope_pattern", [True, False]),
        ("llama biased", "llama", "rope.scaling.attn_factor", 1.2),
        ("llama biased", "llama", "rope.scaling.yarn_ext_factor", 0.5),
        ("qwen3", "qwen3", "attention.sliding_window", 16),
        ("qwen3", "qwen3", "classifier.output_labels", ["yes", "no"]),
        ("gemma2", "gemma2", "rope.freq_base_swa", 500.0),
        ("gemma3_text", "gemma3", "attn_logit_softcapping", 50.0),
        ("starcoder2", "starcoder2", "attention.clamp_kqv", 8.0),
    ],
)
def test_a_setting_that_is_not_read_is_refused_by_name(tmp_path, family, architecture, key, value):
    save_tiny_gguf(path := tmp_path / "files/tiny.gguf", family, architecture, metadata=STARCODER | {key: value})
    with pytest.raises(StartupError, match=f"its setting '{architecture}.{key}' is not supported"):
        find(path)


def test_a_router_of_another_kind_is_refused(tmp_path):
    save_hybrid(softmax := tmp_path / "files/a.gguf", "qwen3_moe", metadata={"expert_gating_func": 1})
    save_hybrid(sigmoid := tmp_path / "files/b.gguf", "qwen3_moe", metadata={"expert_gating_func": 2})
    assert find(softmax).config.num_experts == 6
    with pytest.raises(StartupError, match=r"its setting 'qwen3moe\.expert_gating_func'"):
        find(sigmoid)


@pytest.mark.parametrize(
    ("metadata", "words"),
    [({"prism.hadamard.version": 1}, "its setting 'prism.hadamard.version'"), ({"pooling_type": 3}, "an embedding")],
)
def test_rotated_weights_and_embedding_models_are_refused(tmp_path, metadata, words):
    save_tiny_gguf(path := tmp_path / "files/tiny.gguf", metadata=metadata)
    with pytest.raises(StartupError, match=words):
        find(path)


def test_settings_that_change_nothing_are_accepted(tmp_path):
    """These are what llama.cpp's converter writes for a Granite 4 with neither experts nor Mamba layers, and more."""
    metadata = GRANITE | MAMBA | {"ssm.inner_size": 512, "rope.scaling.finetuned": True}
    metadata |= {"expert_count": 0, "expert_used_count": 0, "expert_shared_feed_forward_length": 512}
    metadata |= {"vocab_size": 340, "attention.value_length": 32, "attention.causal": True, "pooling_type": 0}
    metadata |= {"attention.rope_pattern": [True, True], "attention.sliding_window": 0}
    model = save_tiny_gguf(path := tmp_path / "files/tiny.gguf", "granite", "granite", metadata=metadata)
    assert_same_logits(path, model)


def test_nemotrons_router_chooses_among_its_best_groups(tmp_path):
    metadata, config = {"expert_group_count": 4, "expert_group_used_count": 2}, {"n_group": 4, "topk_group": 2}
    model = save_hybrid(path := tmp_path / "files/tiny.gguf", "nemotron_h", metadata=metadata, config=config)
    assert_same_logits(path, model)


def test_an_attention_factor_below_one_weakens_yarns_own(tmp_path):
    config = {"rope_parameters": YARN | {"attention_factor": 0.9 * (1 + 0.1 * math.log(32))}}
    metadata = YARN_KEYS | {"rope.scaling.yarn_attn_factor": 0.9}
    model = save_tiny_gguf(path := tmp_path / "files/tiny.gguf", "qwen3", "qwen3", config=config, metadata=metadata)
    assert_same_logits(path, model)


def test_a_llama_file_may_record_mistrals_window(tmp_path):
    model = save_tiny_gguf(path := tmp_path / "files/tiny.gguf", "mistral", metadata={"attention.sliding_window": 16})
    assert_same_logits(path, model)


@pytest.mark.parametrize(("rope_base", "window"), [(1e4, 4096), (1e6, None), (5e5, None)])
def test_only_the_first_mistral_7b_has_a_window(tmp_path, rope_base, window):
    config = {"num_hidden_layers": 32, "num_key_value_heads": 8, "hidden_size": 32, "intermediate_size": 32}
    metadata = {"embedding_length": 4096, "feed_forward_length": 14336, "rope.freq_base": rope_base}
    save_tiny_gguf(path := tmp_path / "files/tiny.gguf", "mistral", config=config, metadata=metadata)
    assert getattr(find(path).config, "sliding_window", None) == window


@pytest.mark.parametrize(("recorded", "window"), [(None, 2047), (0, None)])
def test_an_early_phi3_with_a_4k_context_has_its_window(tmp_path, recorded, window):
    metadata = {"context_length": 4096, "attention.sliding_window": recorded}
    save_tiny_gguf(path := tmp_path / "files/tiny.gguf", "phi3", "phi3", metadata=metadata)
    assert find(path).config.sliding_window == window
