"""Writes tiny GPTQ, AWQ and compressed-tensors checkpoints, with none of the libraries that read them."""

import json
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from tests.support.models import save_tiny_model

AWQ_OUTPUTS = [0, 2, 4, 6, 1, 3, 5, 7]  # the output that each nibble of a word holds


@dataclass(frozen=True)
class Rounded:
    codes: torch.Tensor  # [input, output]
    scales: torch.Tensor  # [group, output]
    zeros: torch.Tensor  # [group, output]
    groups: torch.Tensor  # [input]

    @property
    def weights(self):
        """As a linear layer holds them."""
        return ((self.codes - self.zeros[self.groups]) * self.scales[self.groups].float()).T


def _packed(values, bits, word="int32"):
    """Each column becomes one stream of bits, from the lowest bit of its first value, and is cut into words."""
    stream = (values.numpy().astype(np.uint8).T[..., None] >> np.arange(bits, dtype=np.uint8) & 1).reshape(
        values.shape[1], -1
    )
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % np.iinfo(word).bits)))
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view(word).T.copy())


@dataclass(frozen=True)
class Quantiser:
    """Its fields have GPTQ's names."""

    method: str = "gptq"
    bits: int = 4
    group_size: int = 32
    desc_act: bool = False
    sym: bool = True
    checkpoint_format: str = "gptq"
    pack_dtype: str = "int32"
    scale_type: torch.dtype = torch.float16
    ignore: tuple[str, ...] = ()  # the names of modules that stay in floats

    def round(self, weights):
        """Round a linear layer's weights to the nearest level. Some asymmetric groups get the extreme zero points."""
        weights, top, inputs = weights.T.clone(), 2**self.bits - 1, weights.shape[1]
        order = torch.randperm(inputs) if self.desc_act else torch.arange(inputs)
        groups = order // (inputs if self.group_size == -1 else self.group_size)
        if not self.sym:
            weights[groups == 0, 1] = weights[groups == 0, 1].abs()
            weights[groups == 0, 3] = -weights[groups == 0, 3].abs()
        low, high = map(
            torch.stack, zip(*(weights[groups == each].aminmax(dim=0) for each in groups.unique()), strict=True)
        )
        low, high = (-high.maximum(-low), high.maximum(-low)) if self.sym else (low.clamp(max=0), high.clamp(min=0))
        scales = ((high - low) / top).to(self.scale_type)
        zeros = torch.full_like(low, (top + 1) // 2) if self.sym else (-low / scales).round().clamp(0, top)
        return Rounded((weights / scales[groups] + zeros[groups]).round().clamp(0, top), scales, zeros, groups)

    def tensors(self, rounded):
        write = {"gptq": self._gptq, "awq": self._awq, "compressed-tensors": self._compressed_tensors}[self.method]
        return {part: tensor.contiguous() for part, tensor in write(rounded).items()}

    def _gptq(self, rounded):
        def packed(values):
            return _packed(values, self.bits, self.pack_dtype)

        zeros = packed(rounded.zeros.T).T
        if self.checkpoint_format == "gptq" and self.bits == 3:  # the first format subtracts one from each zero point
            zeros = packed((rounded.zeros.T - 1) % 8).T
        elif self.checkpoint_format == "gptq":  # or, at the other widths, a word of ones from each word
            zeros = zeros - packed(torch.ones(32, 1))[0]
        codes = packed(rounded.codes)
        return {"qweight": codes, "qzeros": zeros, "scales": rounded.scales, "g_idx": rounded.groups.int()}

    def _awq(self, rounded):
        def packed(values):
            padded = torch.nn.functional.pad(values, (0, -values.shape[1] % 8))
            return _packed(padded.unflatten(1, (-1, 8))[..., AWQ_OUTPUTS].flatten(1).T, 4).T

        return {"qweight": packed(rounded.codes), "qzeros": packed(rounded.zeros), "scales": rounded.scales}

    def _compressed_tensors(self, rounded):
        tensors = {
            "weight_packed": _packed(rounded.codes, self.bits).T,
            "weight_scale": rounded.scales.T,
            "weight_shape": torch.tensor(rounded.codes.T.shape),
        }
        if not self.sym:
            tensors["weight_zero_point"] = _packed(rounded.zeros.T, self.bits)
        if self.desc_act:
            tensors["weight_g_idx"] = rounded.groups.int()
        return tensors

    @property
    def settings(self):
        """The config's `quantization_config`."""
        common = {"quant_method": self.method, "bits": self.bits, "group_size": self.group_size}
        if self.method == "gptq":
            own = ("desc_act", "sym", "checkpoint_format", "pack_dtype")
            return common | {name: getattr(self, name) for name in own}
        if self.method == "awq":
            return common | {"version": "gemm", "zero_point": not self.sym, "modules_to_not_convert": self.ignore}
        is_grouped = self.group_size != -1
        weights = {
            "num_bits": self.bits,
            "type": "int",
            "symmetric": self.sym,
            "strategy": "group" if is_grouped else "channel",
            "group_size": self.group_size if is_grouped else None,
            "actorder": "group" if self.desc_act else None,
        }
        return {
            "quant_method": self.method,
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}},
            "ignore": ["lm_head", *self.ignore],
        }


def save_tiny_quantised(folder, architecture="llama", **changes):
    """Write a checkpoint, GPTQ by default, and return the float model with the weights that it stands for."""
    model = save_tiny_model(folder, architecture)
    quantise_checkpoint(folder, model.model.layers, "model.layers", **changes)
    return model


def quantise_checkpoint(folder, layers, prefix, **changes):
    """Rewrite the saved tensors of `layers`, and give those the weights that the new tensors stand for."""
    quantiser = Quantiser(**changes)
    tensors = load_file(folder / "model.safetensors")
    for name, module in layers.named_modules(prefix=prefix):
        if isinstance(module, torch.nn.Linear | Conv1D) and name not in quantiser.ignore:
            is_transposed, weights = isinstance(module, Conv1D), tensors.pop(f"{name}.weight")
            rounded = quantiser.round(weights.T if is_transposed else weights)
            tensors |= {f"{name}.{part}": tensor for part, tensor in quantiser.tensors(rounded).items()}
            module.weight.data = rounded.weights.T if is_transposed else rounded.weights
            if module.bias is not None:  # the formats have them in float16
                tensors[f"{name}.bias"] = module.bias.data.half()
                module.bias.data = module.bias.data.half().float()
    save_tensors(folder, tensors)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": quantiser.settings}))


def save_tensors(folder, tensors, name="model.safetensors"):
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / name, {"format": "pt"})
