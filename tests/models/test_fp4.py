"""NVFP4 checkpoints in ModelOpt's layout and compressed-tensors', and the latter's MXFP4 ones."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support.device import require_triton
from tests.support.fp4 import SETTINGS, save_tiny_fp4
from tests.support.loading import assert_same_scores
from tests.support.models import logits_of, open_runner, save_tiny_model
from tests.support.prequantised import save_tensors
from warmchat.errors import StartupError
from warmchat.models.checkpoint import Checkpoint
from warmchat.runners.probe import relative_errors
from warmchat.serving.load.weight_memory import weight_bytes

TOKENS = list(range(10, 50))
MODULE = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize("layout", SETTINGS)
def test_the_weights_are_widened_exactly(tmp_path, layout):
    model = save_tiny_fp4(tmp_path, "qwen3_moe", layout)
    assert_same_scores(open_runner(tmp_path, "float32"), model)


@pytest.mark.parametrize(
    ("architecture", "layout", "kind"),
    [("qwen3_moe", "own file", "fused"), ("qwen3", "mixed", "fused"), ("mixtral", "compressed-tensors", "packed")],
)
def test_on_the_cpu_they_stay_in_four_bits(tmp_path, architecture, layout, kind):
    model, runner = save_tiny_fp4(tmp_path, architecture, layout), open_runner(tmp_path)
    expected = model(torch.tensor([TOKENS])).logits[0].detach().numpy()
    assert (runner.name, runner.precision) == (kind, "nvfp4")
    assert np.median(relative_errors(logits_of(runner, TOKENS), expected)) < 0.05
    runner.close()


def test_a_layer_of_experts_takes_little_more_than_it_does_in_the_files(tmp_path):
    model = save_tiny_fp4(tmp_path, "qwen3_moe", "modelopt")
    matrix = Checkpoint("tiny", tmp_path).stored("model.layers.0.mlp.experts.gate_up_proj")
    expected = model.model.layers[0].mlp.experts.gate_up_proj.detach().flatten(0, 1)
    assert matrix.format.bits_per_weight == 4.625
    torch.testing.assert_close(matrix.dequantise(), expected, rtol=2**-11, atol=0)


def test_the_cuda_layers_run_it(tmp_path):
    require_triton()
    from tests.support.cuda_runners import SMALL, fused_runner

    model = save_tiny_fp4(tmp_path, "qwen3_moe", "modelopt", num_hidden_layers=1, **SMALL)
    expected = model(torch.tensor([TOKENS[:4]])).logits[0].detach().numpy()
    assert relative_errors(logits_of(fused_runner(Checkpoint("tiny", tmp_path)), TOKENS[:4]), expected).max() < 0.005


@pytest.mark.parametrize(
    ("part", "tensor", "words"),
    [
        ("weight_scale", None, "up_proj .* it has no weight_scale"),
        ("weight_scale_2", None, "up_proj .* expected one number in weight_scale_2"),
        ("weight_scale_2", torch.tensor(torch.nan), "not a number"),
        ("weight_scale", torch.ones(7, 7), r"expected weight_scale of shape \[192, 8\]"),
        ("pre_quant_scale", torch.ones(128), "up_proj.pre_quant_scale is not supported"),
    ],
)
def test_a_missing_or_unknown_part_is_named(tmp_path, part, tensor, words):
    save_tiny_fp4(tmp_path, "llama", "modelopt")
    tensors = load_file(tmp_path / "model.safetensors") | {f"{MODULE}.{part}": tensor}
    save_tensors(tmp_path, {name: each for name, each in tensors.items() if each is not None})
    with pytest.raises(StartupError, match=words):
        open_runner(tmp_path, "float32")


def test_another_of_modelopts_methods_is_refused_by_name(tmp_path):
    save_tiny_model(tmp_path, "llama")
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A16_AWQ"}}))
    with pytest.raises(StartupError, match="quantised with ModelOpt's W4A16_AWQ, which is not supported"):
        open_runner(tmp_path)


def test_an_ngram_table_in_fp8_stays_in_its_files_and_is_not_counted(tmp_path):
    save_tiny_fp4(tmp_path, "qwen4_moe_text", "modelopt")
    tensors, before = load_file(tmp_path / "model.safetensors"), weight_bytes(Checkpoint("tiny", tmp_path), "stored")
    shards = {name: tensor.to(torch.float8_e4m3fn) for name, tensor in tensors.items() if "shard_" in name}
    table = next(iter(shards)).partition("shard_")[0]
    save_tensors(tmp_path, tensors | shards | {f"{table}weight_scale": torch.tensor(0.5)})
    checkpoint = Checkpoint("tiny", tmp_path)
    rows = checkpoint.open_table(f"{table}weight")(np.arange(len(first := shards[f"{table}shard_0.weight"])))
    assert torch.equal(torch.from_numpy(rows), first.float() / 2)
    assert before == pytest.approx(weight_bytes(checkpoint, "stored"), abs=1000) and before < checkpoint.stored_bytes
