"""FP8 checkpoints, in each way that their scales are stored."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support.loading import assert_same_scores, edit_json
from tests.support.models import logits_of, open_runner, save_tiny_model
from tests.support.prequantised import save_tensors
from warmchat.errors import StartupError
from warmchat.models.checkpoint import Checkpoint
from warmchat.runners.probe import relative_errors

BLOCK = [48, 80]  # which fits no matrix evenly


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, **weights}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


# The config's settings, the ending of the scales' names, and what each scale covers.
LAYOUTS = {
    "by block": ({"quant_method": "fp8", "weight_block_size": BLOCK}, "_scale_inv", BLOCK),
    "by matrix": ({"quant_method": "fp8", "activation_scheme": "static"}, "_scale", None),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, "_scale", [1, 4096]),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, "_scale", None),
    "compressed by output": (compressed(strategy="channel"), "_scale", [1, 4096]),
    "compressed by block": (compressed(strategy="block", block_structure=BLOCK), "_scale", BLOCK),
}


def rounded(weights, block):
    """The codes, their scales, and the weights that those stand for."""
    rows, columns = block or weights.shape
    scales = torch.tensor([[part.abs().max() / 448 for part in band.split(columns, 1)] for band in weights.split(rows)])
    each = scales[torch.arange(len(weights))[:, None] // rows, torch.arange(weights.shape[1]) // columns]
    codes = (weights / each).to(torch.float8_e4m3fn)
    return codes, scales if block else scales[0, 0], codes.float() * each


def save_tiny_fp8(folder, architecture, layout):
    """Returns the float model with the weights that the checkpoint stands for."""
    (settings, ending, block), model = LAYOUTS[layout], save_tiny_model(folder, architecture)
    tensors = load_file(folder / "model.safetensors")
    widened = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name], tensors[name + ending], widened[name] = rounded(tensors[name], block)
        tensors[name.replace(".weight", ".input_scale")] = torch.ones(())
    save_tensors(folder, widened)
    model = type(model).from_pretrained(folder, attn_implementation="eager")
    save_tensors(folder, tensors)
    edit_json(folder / "config.json", quantization_config=settings)
    return model


@pytest.mark.parametrize(
    ("architecture", "layout"), [*(("qwen3", name) for name in LAYOUTS), ("qwen3_moe", "by block")]
)
def test_the_weights_are_widened_exactly(tmp_path, architecture, layout):
    model = save_tiny_fp8(tmp_path, architecture, layout)
    assert Checkpoint("tiny", tmp_path).quantisation == "fp8"
    assert_same_scores(open_runner(tmp_path, "float32"), model)


def test_on_the_cpu_it_runs_at_int8_by_default(tmp_path):
    model, tokens = save_tiny_fp8(tmp_path, "llama", "by block"), list(range(10, 30))
    runner = open_runner(tmp_path)
    expected = model(torch.tensor([tokens])).logits[0].detach().numpy()
    assert (runner.name, runner.precision) == ("fused", "int8")
    assert np.median(relative_errors(logits_of(runner, tokens), expected)) < 0.05
    runner.close()


@pytest.mark.parametrize(
    ("scales", "words"), [(None, "is in FP8, but has no scales"), (torch.ones(7, 7), "scales of .* do not fit")]
)
@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_missing_or_misshapen_scales_are_named(tmp_path, scales, words, precision):
    save_tiny_fp8(tmp_path, "llama", "by block")
    tensors = load_file(tmp_path / "model.safetensors") | {"model.layers.1.mlp.up_proj.weight_scale_inv": scales}
    save_tensors(tmp_path, {name: tensor for name, tensor in tensors.items() if tensor is not None})
    with pytest.raises(StartupError, match=words):
        open_runner(tmp_path, precision)
