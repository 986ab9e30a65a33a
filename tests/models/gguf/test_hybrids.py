"""GGUF files with experts or recurrent layers, whose tensors llama.cpp's converter splits, joins and reorders."""

import re

import gguf
import numpy as np
import pytest
import torch

from tests.support.gguf_files import WIDTHS, quantised_rows, sizes_of, tokenizer_metadata, write_gguf
from tests.support.loading import find
from tests.support.models import PLAIN_ROPE, logits_of, open_runner, save_tiny_model
from tests.support.tokenizers import byte_level
from warmchat.errors import StartupError
from warmchat.models.reference import reference_logits
from warmchat.runners.probe import relative_errors

TOKENS = list(range(10, 110))
RENAMED = {
    r"dt_bias": "ssm_dt.bias",
    r"router\.weight": "ffn_gate_inp.weight",
    r"router\.scale": "ffn_gate_inp.scale",
    r"per_expert_scale": "ffn_down_exps.scale",
    r"e_score_correction_bias": "exp_probs_b.bias",
    r"layer_scalar": "layer_output_scale.weight",
    r"sinks": "attn_sinks.weight",
    r"experts\.gate_up_proj": "ffn_{}_exps.weight",
    r"experts\.gate_up_proj_bias": "ffn_{}_exps.bias",
    r"experts\.up_proj": "ffn_up_exps.weight",
    r"experts\.down_proj": "ffn_down_exps.weight",
    r"experts\.down_proj_bias": "ffn_down_exps.bias",
    r"input_linear\.weight": "ffn_{}_shexp.weight",
}
DELTA_NET = {
    "ssm.conv_kernel": 4,
    "ssm.state_size": 32,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 256,
    "rope.dimension_count": 32,
}
MAMBA = {"ssm.conv_kernel": 4, "ssm.state_size": 32, "ssm.group_count": 2, "ssm.time_step_rank": 4}
GRANITE = {"embedding_scale": 3.0, "residual_scale": 0.4, "logit_scale": 2.0, "attention.scale": 0.1}
GEMMA = {
    "attention.sliding_window": 16,
    "attention.sliding_window_pattern": [True, False] * 2,
    "attention.key_length": 64,
    "attention.key_length_swa": 32,
    "rope.freq_base": 1e6,
    "final_logit_softcapping": 3.0,
}


def experts(count, used):
    return {"expert_count": count, "expert_used_count": used}


# The family, its architecture in llama.cpp, its metadata beyond the usual sizes, and changes to its config.
FAMILIES = {
    "qwen3_moe": ("qwen3moe", experts(6, 2), {}),
    "granitemoe": ("granitemoe", GRANITE | experts(5, 3), {}),
    "gpt_oss": (
        "gpt-oss",
        experts(5, 3) | {"attention.sliding_window": 16},
        {"swiglu_limit": 7.0, "rope_parameters": PLAIN_ROPE},
    ),
    "gemma4_text": ("gemma4", GEMMA | {"attention.shared_kv_layers": 2, "embedding_length_per_layer_input": 64}, {}),
    "gemma4_text with experts": ("gemma4", GEMMA | experts(5, 2) | {"attention.head_count_kv": [2, 1] * 2}, {}),
    "qwen3_5_text": ("qwen35", DELTA_NET, {"attention_bias": False}),
    "qwen3_5_moe_text": ("qwen35moe", DELTA_NET | experts(6, 2), {}),
    "qwen3_next": ("qwen3next", DELTA_NET | experts(6, 2), {"mlp_only_layers": []}),
    "lfm2": (
        "lfm2",
        {"shortconv.l_cache": 3, "rope.freq_base": 1e6, "attention.head_count_kv": [0, 2],
         "attention.layer_norm_rms_epsilon": 1e-5},
        {},
    ),
    "granitemoehybrid with experts": (
        "granitehybrid",
        GRANITE | MAMBA | experts(5, 3) | {"ssm.inner_size": 512, "rope.scaling.finetuned": False},
        {},
    ),
    "nemotron_h": (
        "nemotron_h_moe",
        MAMBA | experts(8, 2) | {"ssm.inner_size": 128, "attention.layer_norm_epsilon": 1e-5,
                                 "expert_weights_norm": True, "expert_weights_scale": 2.5},
        {},
    ),
}  # fmt: skip


def tiled(values, size, axis=0):
    """The last 4 * size entries are four value heads, which go from [key head, head of its group] to the reverse."""
    others, heads = values.tensor_split([values.shape[axis] - 4 * size], axis)
    return torch.cat(
        [others, heads.unflatten(axis, (2, 2, size)).transpose(axis, axis + 1).flatten(axis, axis + 2)], axis
    )


def converted(name, values, architecture):
    """Pairs of a name and a tensor."""
    if name.endswith("ssm_a"):
        values = -values.exp()
    if architecture.startswith(("qwen35", "qwen3next")) and name.endswith("norm.weight") and "ssm" not in name:
        values = values + 1
    if architecture.startswith("qwen35") and (match := re.search(r"attn_qkv|attn_gate|ssm_(?!norm)\w+", name)):
        size = 1 if match[0] in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta") else 64
        values = tiled(values, size, axis=int(match[0] == "ssm_out"))
    if architecture.startswith("granite") and re.search(r"attn_[qk]\.", name):
        values = values.unflatten(0, (-1, 2, 16)).transpose(1, 2).flatten(0, 2)
    if architecture == "gpt-oss" and name.endswith("exps.weight"):
        values = values.mT
    if architecture == "qwen3next" and "ssm_in" in name:
        *qkv, gate = (part.flatten(0, 1) for part in values.unflatten(0, (2, -1)).split([32, 32, 128, 128], 1))
        return [(name.replace("ssm_in", "attn_qkv"), torch.cat(qkv)), (name.replace("ssm_in", "attn_gate"), gate)]
    if "{}" in name:
        halves = (values[:, 0::2], values[:, 1::2]) if architecture == "gpt-oss" else values.chunk(2, -2)
        return zip(map(name.format, ("gate", "up")), halves, strict=True)
    return [(name, values.squeeze() if values.numel() > 1 else values)]


def save(path, family, change=lambda tensors: tensors):
    architecture, metadata, changes = FAMILIES[family]
    model = save_tiny_model(path.parent.parent / "source", family, **WIDTHS | changes)
    known_as = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(known_as, model.config.num_hidden_layers), {}
    for own, values in model.state_dict().items():
        name = names.get_name(own.replace("model.", "backbone.") if "nemo" in family else own, (".weight", ".bias"))
        for pattern, renamed in RENAMED.items():
            if re.search(f"{pattern}$", own):
                name = f"blk.{own.split('.')[2]}.{renamed}"
        tensors |= {name: part.contiguous().numpy() for name, part in converted(name, values, architecture)}
    if architecture == "gemma4":
        tensors["rope_freqs.weight"] = np.float32([1] * 8 + [1e30] * 24)
    config = model.config.per_layer_config[0] if architecture == "gemma4" else model.config
    write_gguf(path, architecture, sizes_of(config) | tokenizer_metadata(byte_level()) | metadata, change(tensors))
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_gives_its_originals_logits(tmp_path, family):
    model = save(path := tmp_path / "files/tiny.gguf", family)
    expected, checkpoint = model(torch.tensor([TOKENS])).logits[0].detach().numpy(), find(path)
    exact = reference_logits(checkpoint.config, checkpoint.tensor, TOKENS, range(len(TOKENS)))
    assert relative_errors(exact, expected).max() < 1e-3
    runner = open_runner(path)
    assert runner.name == "fused"
    assert np.median(relative_errors(logits_of(runner, TOKENS), expected)) < 0.01


@pytest.mark.parametrize(
    ("family", "change", "cause"),
    [
        ("qwen3_5_text", {"blk.0.ssm_a": None}, "lacks the tensor blk.0.ssm_a"),
        ("qwen3_5_text", {"blk.0.ssm_beta.weight": np.ones((2, 256), np.float32)}, "ssm_beta.weight has the shape"),
        ("qwen3_moe", {"blk.1.ffn_up_exps.weight": np.ones((5, 64, 256), np.float32)}, "exps.weight has the shape"),
        ("gemma4_text", {"blk.0.altup.weight": np.ones(4, np.float32)}, "no place for its tensor 'blk.0.altup"),
    ],
)
def test_a_tensor_that_is_missing_or_does_not_fit_is_named(tmp_path, family, change, cause):
    save(path := tmp_path / "files/tiny.gguf", family, lambda tensors: tensors | change)
    with pytest.raises(StartupError, match=cause):
        open_runner(path)


def test_a_delta_nets_projections_may_be_joined(tmp_path):
    def join(tensors):
        for layer in ("blk.0", "blk.2"):
            for joined, parts in {
                "attn_qkv_gate": ("attn_qkv", "attn_gate"),
                "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
            }.items():
                tensors[f"{layer}.{joined}.weight"] = np.concatenate(
                    [tensors.pop(f"{layer}.{part}.weight") for part in parts]
                )
        return tensors

    save(apart := tmp_path / "files/apart.gguf", "qwen3_5_text")
    save(joined := tmp_path / "files/joined.gguf", "qwen3_5_text", join)
    assert (logits_of(open_runner(joined), TOKENS) == logits_of(open_runner(apart), TOKENS)).all()


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("qwen3_5_text", {"ssm_out": "Q4_K", "attn_qkv": "Q6_K", "attn_gate": "Q4_0", "attn_q": "Q5_K"}),
        ("qwen3_moe", {"ffn_gate_exps": "Q4_K", "ffn_up_exps": "Q4_K", "ffn_down_exps": "Q8_0"}),
        ("qwen3_moe", {"ffn_gate_exps": "Q4_K", "ffn_up_exps": "Q6_K"}),
        ("gpt_oss", dict.fromkeys(("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"), "MXFP4")),
    ],
)
def test_quantised_tensors_are_reordered_as_floats_are(tmp_path, family, kinds):
    def quantise(tensors, as_floats):
        for seed, (name, values) in enumerate(tensors.items()):
            if name.endswith(".weight") and (kind := kinds.get(name.split(".")[-2])):
                rows = quantised_rows(kind, (values.size // values.shape[-1], values.shape[-1]), seed)
                rows = rows.reshape(*values.shape[:-1], -1)
                tensors[name] = gguf.dequantize(rows, gguf.GGMLQuantizationType[kind]) if as_floats else (rows, kind)
        return tensors

    save(floats := tmp_path / "files/floats.gguf", family, lambda tensors: quantise(tensors, True))
    save(quantised := tmp_path / "files/quantised.gguf", family, lambda tensors: quantise(tensors, False))
    expected, runner = logits_of(open_runner(floats, "float32"), TOKENS), open_runner(quantised)
    assert runner.name == "fused"
    assert np.median(relative_errors(logits_of(runner, TOKENS), expected)) < 0.1
