"""gpt-oss as it is published, with its experts in MXFP4."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.loading import assert_same_scores, edit_json
from tests.support.models import logits_of, open_runner, save_tiny_model
from warmchat.errors import StartupError
from warmchat.models.weights import mxfp4
from warmchat.runners.probe import relative_errors

TOKENS = list(range(10, 110))


def save_packed(folder, change=lambda tensors: None):
    model, path = save_tiny_model(folder, "gpt_oss"), folder / "model.safetensors"
    tensors = load_file(path)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 3:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            parameter.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    change(tensors)
    save_file(tensors, path, {"format": "pt"})
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return model


def test_the_fused_runner_keeps_the_experts_at_four_bits(tmp_path):
    model = save_packed(tmp_path)
    runner = open_runner(tmp_path)
    assert (runner.name, runner.precision) == ("fused", "mxfp4") and mxfp4.MXFP4 in runner.model.packed.formats
    expected = model(torch.tensor([TOKENS])).logits[0].detach().numpy()
    assert np.median(relative_errors(logits_of(runner, TOKENS), expected)) < 0.06


def test_a_float_precision_runs_the_dequantised_experts(tmp_path):
    model = save_packed(tmp_path)
    assert_same_scores(open_runner(tmp_path, "float32"), model)


def test_missing_scales_are_named(tmp_path):
    save_packed(tmp_path, lambda tensors: tensors.pop("model.layers.1.mlp.experts.down_proj_scales"))
    with pytest.raises(StartupError, match=r"lack model\.layers\.1\.mlp\.experts\.down_proj_scales"):
        open_runner(tmp_path)
