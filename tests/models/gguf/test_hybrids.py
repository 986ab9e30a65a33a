"""GGUF files with experts or recurrent layers, whose tensors llama.cpp's converter splits, joins and reorders."""

import gguf
import numpy as np
import pytest
import torch

from tests.support.gguf_files import quantised_rows
from tests.support.gguf_hybrids import FAMILIES, save_hybrid
from tests.support.loading import find
from tests.support.models import logits_of, open_runner
from warmchat.errors import StartupError
from warmchat.models.reference.forward import reference_logits
from warmchat.runners.probe import relative_errors

TOKENS = list(range(10, 110))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_gives_its_originals_logits(tmp_path, family):
    model = save_hybrid(path := tmp_path / "files/tiny.gguf", family)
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
    save_hybrid(path := tmp_path / "files/tiny.gguf", family, lambda tensors: tensors | change)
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

    save_hybrid(apart := tmp_path / "files/apart.gguf", "qwen3_5_text")
    save_hybrid(joined := tmp_path / "files/joined.gguf", "qwen3_5_text", join)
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

    save_hybrid(floats := tmp_path / "files/floats.gguf", family, lambda tensors: quantise(tensors, True))
    save_hybrid(quantised := tmp_path / "files/quantised.gguf", family, lambda tensors: quantise(tensors, False))
    expected, runner = logits_of(open_runner(floats, "float32"), TOKENS), open_runner(quantised)
    assert runner.name == "fused"
    assert np.median(relative_errors(logits_of(runner, TOKENS), expected)) < 0.1
