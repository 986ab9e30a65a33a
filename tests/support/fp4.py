"""Writes tiny NVFP4 and MXFP4 checkpoints, with neither ModelOpt nor compressed-tensors."""

import json

import torch
from safetensors.torch import load_file

from tests.support.loading import edit_json
from tests.support.models import save_tiny_model
from tests.support.prequantised import save_tensors

VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])  # by code


def compressed(group_size):
    weights = {"type": "float", "num_bits": 4, "group_size": group_size}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


SETTINGS = {
    "modelopt": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
    "own file": {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}},
    "mixed": {
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "W4A16_NVFP4"}},
    },
    "compressed-tensors": compressed(16),
    "mxfp4": compressed(32),
}


def rounded(weights, layout):
    """A module's tensors, and the weights that they stand for. Some groups are far smaller than their neighbours."""
    groups = weights.unflatten(1, (-1, 32 if layout == "mxfp4" else 16)).clone()
    groups[::3, 1] *= torch.logspace(-1, -5, len(groups[::3]))[:, None]
    factor, peaks = groups.abs().max() / (6 * 448), groups.abs().amax(2) / 6
    if layout == "mxfp4":
        scales = peaks.log2().ceil().clamp(min=-20).exp2()
        stored = (scales.log2() + 127).to(torch.uint8)
    else:
        stored = (peaks / factor).clamp(2**-9, 448).to(torch.float8_e4m3fn)
        scales = stored.float() * factor
    codes = ((groups / scales[..., None])[..., None] - VALUES).abs().argmin(-1)
    packed = (codes.flatten(1)[:, 0::2] + 16 * codes.flatten(1)[:, 1::2]).to(torch.uint8)
    tensors = {
        "compressed-tensors": {"weight_packed": packed, "weight_global_scale": 1 / factor[None]},
        "mxfp4": {"weight_packed": packed},
    }.get(layout, {"weight": packed, "weight_scale_2": factor, "input_scale": torch.ones(())})
    return tensors | {"weight_scale": stored}, (VALUES[codes] * scales[..., None]).flatten(1)


def save_tiny_fp4(folder, architecture, layout, **changes):
    """Returns the float model with the weights that the checkpoint stands for."""
    model = save_tiny_model(folder, architecture, **changes)
    tensors = load_file(folder / "model.safetensors")
    widened = dict(tensors)
    for name in [name for name in tensors if name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
        weights = tensors.pop(name)
        if layout == "mixed" and "self_attn" in name:
            parts = {"weight": (weights * 64).to(torch.float8_e4m3fn), "weight_scale": torch.tensor(1 / 64)}
            widened[name] = parts["weight"].float() / 64
        else:
            parts, widened[name] = rounded(weights, layout)
        tensors |= {name.replace(".weight", f".{part}"): tensor for part, tensor in parts.items()}
    save_tensors(folder, widened)
    model = type(model).from_pretrained(folder, attn_implementation="eager")
    save_tensors(folder, tensors)
    if layout == "own file":
        (folder / "hf_quant_config.json").write_text(json.dumps(SETTINGS[layout]))
    else:
        edit_json(folder / "config.json", quantization_config=SETTINGS[layout])
    return model
