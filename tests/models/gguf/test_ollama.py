"""Files with the names and omissions of Ollama's converters give the models that they were made from."""

import itertools
import re

import gguf
import numpy as np
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.gguf_files import assert_same_logits, save_tiny_gguf
from tests.support.gguf_hybrids import joined, save_hybrid
from tests.support.loading import find
from tests.support.models import LINEAR_ROPE, LONG_ROPE, PLAIN_ROPE, YARN, logits_of, open_runner, rope_by_layer_type
from warmchat.runners.probe import relative_errors

VISION = {"vision.block_count": 27, "mm.tokens_per_image": 256}
VISION_TENSORS = {name: np.ones(8, np.float32) for name in ("v.post_layernorm.weight", "mm.mm_soft_emb_norm.weight")}
GLOBAL_ROPE = {"rope_type": "default", "rope_theta": 1e6}


def save_gemma3(path, layers, rope_parameters, metadata, **options):
    config = {
        "num_hidden_layers": layers,
        "layer_types": ["sliding_attention" if (layer + 1) % 6 else "full_attention" for layer in range(layers)],
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_attention_heads": 2,
        "query_pre_attn_scalar": 32,
    }
    metadata = {"attention.sliding_window": 16} | metadata
    return save_tiny_gguf(path, "gemma3_text", "gemma3", config=config | rope_parameters, metadata=metadata, **options)


def test_a_text_only_gemma3_has_its_two_rope_bases_and_no_soft_cap(tmp_path):
    by_type = {
        "full_attention": GLOBAL_ROPE | {"rope_theta": 5e5},
        "sliding_attention": PLAIN_ROPE | {"rope_theta": 500},
    }
    metadata = {"rope.global.freq_base": 5e5, "rope.local.freq_base": 500.0, "final_logit_softcapping": 30.0}
    model = save_gemma3(path := tmp_path / "files/blob", 6, {"rope_parameters": by_type}, metadata)
    assert_same_logits(path, model)


@pytest.mark.parametrize("layers", [34, 48, 62])
def test_a_larger_gemma3_has_the_scaling_base_and_epsilon_that_its_file_leaves_out(tmp_path, layers):
    metadata = VISION | {"attention.layer_norm_rms_epsilon": None}
    path = tmp_path / "files/blob"
    model = save_gemma3(path, layers, rope_by_layer_type(LINEAR_ROPE), metadata, tensors=VISION_TENSORS)
    assert_same_logits(path, model)


def test_a_gemma3_from_llama_cpp_is_taken_at_its_word(tmp_path):
    metadata = {"rope.freq_base": 1e6, "final_logit_softcapping": 30.0}
    config = rope_by_layer_type(GLOBAL_ROPE) | {"final_logit_softcapping": 30.0}
    model = save_gemma3(path := tmp_path / "files/tiny.gguf", 34, config, metadata)
    assert_same_logits(path, model)


def test_ministrals_yarn_and_temperature_are_read_under_ollamas_names(tmp_path):
    rope = YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0}
    keys = {"type": "yarn", "original_context_length": 32, "factor": 32.0, "beta_fast": 4.0, "beta_slow": 0.5}
    keys |= {"mscale": 1.0, "mscale_all_dim": 1.0}
    metadata = {f"rope.scaling.{key}": value for key, value in keys.items()} | {"rope.scaling_beta": 0.1}
    metadata |= {"image_token_index": 10, "spatial_merge_size": 2, "mm.projector_bias": False}
    config = {"rope_parameters": rope | {"llama_4_scaling_beta": 0.1}}
    path = tmp_path / "files/blob"
    model = save_tiny_gguf(path, "ministral3", "mistral3", config=config, metadata=metadata, tensors=VISION_TENSORS)
    assert_same_logits(path, model)


def test_a_mistral_with_plain_rope_may_list_empty_scaling(tmp_path):
    metadata = {"rope.scaling.type": "default", "rope.scaling.factor": 0.0, "rope.scaling.yarn_beta_fast": 0.0}
    model = save_tiny_gguf(path := tmp_path / "files/blob", "llama biased", "mistral3", metadata=metadata)
    assert_same_logits(path, model)


def test_olmo3_has_its_own_name_and_attention_factor(tmp_path):
    keys = {"type": "yarn", "original_context_length": 32, "factor": 32.0, "attn_factor": 1.1}
    metadata = {f"rope.scaling.{key}": value for key, value in keys.items()}
    metadata |= {"attention.sliding_window": 16, "attention.sliding_window_pattern": [True, False]}
    config = rope_by_layer_type(YARN | {"attention_factor": 1.1})
    model = save_tiny_gguf(path := tmp_path / "files/blob", "olmo3", "olmo2", config=config, metadata=metadata)
    path.write_bytes(path.read_bytes().replace(b"olmo2", b"olmo3"))
    assert_same_logits(path, model)


def test_a_llamas_rope_covers_a_head_that_is_not_the_width_over_the_heads(tmp_path):
    metadata = {"attention.head_dim": 64, "rope.dimension_count": 32}
    model = save_tiny_gguf(path := tmp_path / "files/blob", config={"head_dim": 64}, metadata=metadata)
    assert_same_logits(path, model)


QWEN_KEYS = {"mrope_sections": [6, 5, 5], "rope.mrope_section": [6, 5, 5], "rope.mrope_interleaved": True}
QWEN_KEYS |= {"full_attention_interval": 2, "image_token_id": 9, "norm_top_k_prob": True}
GLM_KEYS = {"attention.head_count_kv": 8, "attention.key_length": 96, "attention.key_length_mla": 160}
GLM_KEYS |= {"expert_group_count": None, "expert_group_used_count": None}
DT = {"ssm_dt.bias": "ssm_dt"}
GPT_OSS_YARN = YARN | {"truncate": False}


@pytest.mark.parametrize(
    ("family", "architecture", "renamed", "options"),
    [
        ("qwen3_5_text", "qwen35", DT, {"metadata": QWEN_KEYS | {"ssm.v_head_reordered": True}}),
        ("qwen3_5_moe_text", "qwen3next", DT, {"metadata": QWEN_KEYS | {"ssm.v_head_reordered": True}}),
        ("qwen3_next", "qwen3next", DT, {}),
        ("qwen3_next", "qwen35moe", {}, {}),
        ("qwen3_moe", "qwen3moe", {}, {"metadata": {"norm_top_k_prob": False}, "config": {"norm_topk_prob": False}}),
        ("qwen3_vl_moe_text", "qwen3vlmoe", {}, {"metadata": {"norm_top_k_prob": False}}),
        ("nemotron_h", "nemotron_h_omni", {}, {}),
        ("glm4_moe_lite", "glm4moelite", {}, {"metadata": GLM_KEYS}),
        ("lfm2_moe", "lfm2moe", {"token_embd_norm": "output_norm"},
         {"metadata": {"expert_weights_scale": 1.5}, "config": {"routed_scaling_factor": 1.5}}),
        ("lfm2", "lfm2", {"token_embd_norm": "output_norm"}, {}),
        ("gemma4_text with experts", "gemma4", {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}, {}),
        (
            "gpt_oss",
            "gptoss",
            {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"},
            {"metadata": {"rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 32},
             "config": {"rope_parameters": GPT_OSS_YARN}},
        ),
    ],
)  # fmt: skip
def test_ollamas_names_for_architectures_and_tensors_are_read(tmp_path, family, architecture, renamed, options):
    def rename(tensors):
        for ours, theirs in renamed.items():
            assert any(ours in name for name in tensors)
            tensors = {name.replace(ours, theirs): values for name, values in tensors.items()}
        return tensors | {"mtp.fc.weight": np.ones(8, np.float32)}

    model = save_hybrid(path := tmp_path / "files/blob", family, rename, named=architecture, **options)
    assert_same_logits(path, model)


def test_the_first_gpt_oss_has_joined_projections_and_an_mxfp4_of_its_own(tmp_path):
    """Its experts' gate and up outputs take turns, and its codes are paired, as in OpenAI's own files."""
    rng, stored = np.random.default_rng(0), {}
    for layer, (name, shape) in itertools.product((0, 1), [("gate_up", (5, 1024, 8)), ("down", (5, 256, 16))]):
        scales, codes = rng.integers(120, 123, shape, np.uint8), rng.integers(0, 256, (*shape, 16), np.uint8)
        stored[layer, name] = codes, scales

    def as_early(tensors):
        for (layer, name), (codes, scales) in stored.items():
            blocks = np.concatenate([scales[..., None], codes], -1).reshape(*scales.shape[:2], -1)
            tensors[f"blk.{layer}.ffn_{name}_exps.weight"] = blocks, "MXFP4"
        for layer in (0, 1):
            biases = [tensors[f"blk.{layer}.ffn_{part}_exps.bias"] for part in ("gate", "up")]
            tensors[f"blk.{layer}.ffn_gate_up_exps.bias"] = np.stack(biases, -1).reshape(5, -1)
        kept = {name: values for name, values in tensors.items() if not re.search("ffn_(gate|up)_exps", name)}
        return joined(kept, "attn_qkv", "attn_q", "attn_k", "attn_v")

    metadata = {"rope.scaling.factor": 0.0, "rope.scaling.original_context_length": 32}
    options = {"named": "gptoss", "metadata": metadata, "config": {"rope_parameters": GPT_OSS_YARN}}
    model = save_hybrid(path := tmp_path / "files/blob", "gpt_oss", as_early, **options)
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        if tensor.tensor_type == gguf.GGMLQuantizationType.MXFP4:
            tensor.field.parts[4][0] = 4  # its type
    for (layer, name), arrays in stored.items():
        weights = convert_moe_packed_tensors(*map(torch.from_numpy, arrays), dtype=torch.float32)
        getattr(model.model.layers[layer].mlp.experts, f"{name}_proj").data = weights
    assert_same_logits(path, model)
    expected = model(torch.tensor([tokens := list(range(10, 60))])).logits[0].detach().numpy()
    assert np.median(relative_errors(logits_of(open_runner(path), tokens), expected)) < 0.1


def test_a_phi3_without_long_rope_has_empty_factors(tmp_path):
    factors = dict.fromkeys(("rope_factors_long.weight", "rope_factors_short.weight"), np.ones(0, np.float32))
    path, metadata = tmp_path / "files/blob", {"attention.sliding_window": 20}
    assert_same_logits(path, save_tiny_gguf(path, "phi3", "phi3", metadata=metadata, tensors=factors))


def test_phi4_minis_factors_show_how_much_of_a_head_is_rotated(tmp_path):
    factors = {f"rope_factors_{kind}.weight": np.float32(LONG_ROPE[f"{kind}_factor"]) for kind in ("long", "short")}
    metadata = {"rope.dimension_count": 64, "rope.scaling.original_context_length": 32}
    metadata["rope.scaling.attn_factor"] = 2**0.5
    options = {"config": {"num_attention_heads": 4, "partial_rotary_factor": 0.5}, "metadata": metadata}
    model = save_tiny_gguf(path := tmp_path / "files/blob", "phi3 with LongRoPE", "phi3", tensors=factors, **options)
    assert_same_logits(path, model)


def test_bundled_encoders_do_not_count_as_weights(tmp_path):
    save_tiny_gguf(plain := tmp_path / "files/plain")
    save_tiny_gguf(bundled := tmp_path / "files/bundled", metadata=VISION, tensors=VISION_TENSORS)
    assert find(bundled).stored_bytes == find(plain).stored_bytes
