"""Writes tiny GPTQ checkpoints, with none of the libraries that read them."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import save_tiny_model


def _packed(values, bits):
    """Each int32 holds consecutive rows, the first in its lowest bits."""
    words = values.numpy().astype(np.uint32).reshape(-1, 32 // bits, values.shape[1])
    shifts = np.arange(0, 32, bits, dtype=np.uint32)[:, None]
    return torch.from_numpy(np.bitwise_or.reduce(words << shifts, axis=1).view(np.int32))


def _quantise(weights, bits, group_size, desc_act, sym, checkpoint_format):
    """Round `[inputs, outputs]` weights to the nearest level. Returns the stored tensors, and what they stand for."""
    top, inputs = 2**bits - 1, len(weights)
    groups = (torch.randperm(inputs) if desc_act else torch.arange(inputs)) // (group_size % (inputs + 1))
    grouped = torch.stack([weights[groups == group] for group in groups.unique()])
    low, high = (-grouped.abs().amax(1), grouped.abs().amax(1)) if sym else grouped.aminmax(dim=1)
    scales = ((high - low) / top).half()
    zeros = torch.full_like(low, (top + 1) // 2) if sym else (-low / scales).round().clamp(1, top)
    levels = (weights / scales[groups] + zeros[groups]).round().clamp(0, top)
    stored_zeros = zeros - 1 if checkpoint_format == "gptq" else zeros  # the first format stores one less
    stored = {
        "qweight": _packed(levels, bits),
        "qzeros": _packed(stored_zeros.T, bits).T.contiguous(),
        "scales": scales,
        "g_idx": groups.int(),
    }
    return stored, (levels - zeros[groups]) * scales[groups].float()


def save_tiny_gptq(folder, architecture="llama", **changes):
    """Write a checkpoint, and return the float model with the weights that it stands for."""
    model = save_tiny_model(folder, architecture)
    quantise_checkpoint(folder, model.model.layers, "model.layers", **changes)
    return model


def quantise_checkpoint(folder, layers, prefix, **changes):
    """Rewrite the saved tensors of `layers`, and give those the weights that the new tensors stand for."""
    scheme = {"bits": 4, "group_size": 32, "desc_act": False, "sym": True, "checkpoint_format": "gptq"} | changes
    tensors = load_file(folder / "model.safetensors")
    for name, module in layers.named_modules(prefix=prefix):
        if isinstance(module, torch.nn.Linear):
            stored, rounded = _quantise(tensors.pop(f"{name}.weight").T, **scheme)
            tensors |= {f"{name}.{part}": tensor.contiguous() for part, tensor in stored.items()}
            module.weight.data = rounded.T
            if module.bias is not None:  # the format has them in float16
                tensors[f"{name}.bias"] = module.bias.data.half()
                module.bias.data = module.bias.data.half().float()
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "gptq", **scheme}})
    )
