"""NVFP4 checkpoints, and compressed-tensors' MXFP4 ones. Any of their matrices may be in FP8 or in floats instead.

Both formats have 4-bit floats, two to a byte from the low nibble. NVFP4 has an FP8 scale for each 16, and one more
factor for the matrix. MXFP4 has a power of two for each 32.

    layout              codes [outputs, inputs / 2]  scales [outputs, groups]  the matrix's factor
    ModelOpt            weight                       weight_scale              weight_scale_2, which multiplies
    compressed-tensors  weight_packed                weight_scale              weight_global_scale, which divides
"""

import fnmatch
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from warmchat.errors import StartupError
from warmchat.models.quantise.gpu_format import gpu_format
from warmchat.models.quantise.quantised import QuantisedMatrix, joined
from warmchat.models.weights import experts, fp8, modelopt, mxfp4
from warmchat.models.weights.config import ModelConfig
from warmchat.models.weights.prequantised.grouped import BLOCKS
from warmchat.models.weights.prequantised.scheme import COMPRESSED_TENSORS, module_pattern, quantised_weights

LABEL = "nvfp4"
GROUP = 16
ALGORITHMS = {"NVFP4", "W4A16_NVFP4"}  # ModelOpt's names
PACKED, SCALES, MULTIPLIER, DIVISOR = "weight_packed", "weight_scale", "weight_scale_2", "weight_global_scale"
UNUSED_PARTS = ("input_global_scale", "k_bias", "v_bias")  # for quantising activations and KV
# These would change a matrix's output: AWQ's scales, SVDQuant's residual, and the scales of stacked experts.
UNREAD_PART = re.compile(r"pre_quant_scale|svdquant_lora_\w+|weight_zero_point|weight_g_idx|\w+_weight_scale(_2)?")
# A level is twice its code's value, and a step is 1/256 of its FP8 number. A block's scale makes up for both.
SCALE_FACTOR = 256 / 2
NVFP4 = replace(mxfp4.MXFP4, group=GROUP, block=BLOCKS[0], has_scale_steps=True, has_float_steps=True)


@dataclass(frozen=True)
class _Unpacked:
    matrix: QuantisedMatrix
    correction: float = 1.0  # what rounding the matrix's factor to float16 has lost


class Fp4Reader(fp8.Fp8Reader):
    _gpu_growth_of_floats = 1

    def __init__(self, config: ModelConfig, folder: Path, label: str) -> None:
        super().__init__(config, folder, label)
        self._label, self._format = label, NVFP4 if label == LABEL else mxfp4.MXFP4
        self._stored_bits = self._format.bits + 8 / self._format.group  # a group's scale is one byte

    @property
    def gpu_bytes(self) -> int:
        growth = gpu_format(self._format).bits_per_weight - self._stored_bits
        return self.stored_bytes + int(self._quantised_weights * growth / 8)

    def read(self, name: str) -> torch.Tensor:
        if name not in self._modules:
            return super().read(name)
        unpacked = self._unpack(name)
        return self._as_parameter(name, unpacked.matrix.dequantise().mul_(unpacked.correction))

    def stored(self, name: str) -> QuantisedMatrix | torch.Tensor:
        if name in self._modules:
            return self._unpack(name).matrix
        parts = experts.part_names(name, self._modules)
        return joined([self.stored(part) for names in parts for part in names]) or self.floats(name)

    def table_rows(self, name: str, rows: slice) -> torch.Tensor:
        return self.read(name)[rows] if name in self._modules else super().table_rows(name, rows)

    def _plain_name(self, key: str) -> str | None:
        module, _, part = key.rpartition(".")
        if part == PACKED:
            return f"{module}.weight"
        is_scale = part in (MULTIPLIER, DIVISOR) or (part == SCALES and f"{module}.{PACKED}" in self._paths)
        return None if is_scale or part in UNUSED_PARTS else super()._plain_name(key)

    def _estimate_bytes(self) -> int:
        floats = self.config.skeleton.parameters - self._quantised_weights
        return int(self._quantised_weights * self._stored_bits / 8) + 2 * floats

    @cached_property
    def _quantised_weights(self) -> int:
        settings = self.config.quantization_config
        ignored = [str(each) for each in settings.get("ignore") or settings.get("exclude_modules") or ()]
        if settings["quant_method"] == modelopt.METHOD:
            return quantised_weights(self.config.skeleton, [re.compile(fnmatch.translate(each)) for each in ignored])
        return quantised_weights(self.config.skeleton, list(map(module_pattern, ignored)))

    @cached_property
    def _modules(self) -> dict[str, str]:
        """For each matrix of 4-bit floats, the stored name of its module."""
        keys = {name: key.rpartition(".") for name, (_, key) in self.tensor_files.items()}
        for module, _, part in keys.values():
            if UNREAD_PART.fullmatch(part):
                raise StartupError(
                    f"cannot load {self.config.name}: {self._label} with {module}.{part} is not supported"
                )
        return {
            name: module
            for name, (module, _, part) in keys.items()
            if part == PACKED or (part == "weight" and self._types[f"{module}.weight"] == "U8")
        }

    def _unpack(self, name: str) -> _Unpacked:
        module, names = self._modules[name], ("weight", PACKED, SCALES, MULTIPLIER, DIVISOR)
        parts = {part: self._read_key(key) for part in names if (key := f"{module}.{part}") in self._paths}
        try:
            return _unpack(parts)
        except ValueError as error:
            raise StartupError(f"cannot read {module} of {self.config.name} as {self._label}: {error}") from error


def label_of(config: ModelConfig) -> str | None:
    """The format's name, if this reader covers the checkpoint."""
    if not isinstance(settings := config.quantization_config, dict):
        return None
    if settings.get("quant_method") == modelopt.METHOD:
        return LABEL if (others := modelopt.algorithms(settings) - fp8.ALGORITHMS) and others <= ALGORITHMS else None
    if settings.get("quant_method") != COMPRESSED_TENSORS or settings.get("transform_config"):
        return None
    kinds = {_kind(weights) for weights in fp8.weight_settings(settings)} - {fp8.LABEL}
    return kinds.pop() if len(kinds) == 1 else None


def _kind(weights: Mapping[str, Any]) -> str | None:
    if weights.get("type") != "float":
        return None
    if weights.get("num_bits") == 8:
        return fp8.LABEL
    if weights.get("num_bits") != 4 or weights.get("group_size") not in (GROUP, mxfp4.MXFP4.group):
        return None
    return LABEL if weights["group_size"] == GROUP else mxfp4.METHOD


def _unpack(parts: Mapping[str, torch.Tensor]) -> _Unpacked:
    """Raises ValueError if a part is missing or does not agree with the others."""
    packed = parts[PACKED if PACKED in parts else "weight"]
    if packed.dtype != torch.uint8 or packed.ndim != 2:
        raise ValueError(f"expected a matrix of bytes, got {packed.dtype} of shape {list(packed.shape)}")
    if (scales := parts.get(SCALES)) is None:
        raise ValueError(f"it has no {SCALES}")
    codes = mxfp4.unpack_codes(packed.numpy())
    is_mxfp4 = scales.dtype == torch.uint8 and PACKED in parts and DIVISOR not in parts
    outputs, inputs, group = *codes.shape, mxfp4.MXFP4.group if is_mxfp4 else GROUP
    if scales.shape != (outputs, inputs / group):
        raise ValueError(f"expected {SCALES} of shape [{outputs}, {inputs / group:g}], got {list(scales.shape)}")
    if is_mxfp4:
        return _Unpacked(QuantisedMatrix(mxfp4.MXFP4, codes, mxfp4.scales_of(scales.numpy())))
    if scales.dtype != torch.float8_e4m3fn or (steps := scales.view(torch.uint8)).max() > 126:  # NaN, or negative
        raise ValueError(f"expected positive FP8 (E4M3) numbers in {SCALES}")
    scale = _factor(parts) * SCALE_FACTOR
    if not 0 <= scale <= np.finfo(np.float16).max:
        raise ValueError("its global scale is negative, too large, or not a number")
    block = next(size for size in BLOCKS if inputs % size == 0)
    block_scales, rounded = np.full((outputs, inputs // block), scale, np.float16), float(np.float16(scale))
    matrix = QuantisedMatrix(replace(NVFP4, block=block), codes, block_scales, steps.numpy().view(np.int8))
    return _Unpacked(matrix, scale / rounded if rounded else 0.0)


def _factor(parts: Mapping[str, torch.Tensor]) -> float:
    name = DIVISOR if PACKED in parts else MULTIPLIER
    if name not in parts or parts[name].numel() != 1:
        raise ValueError(f"expected one number in {name}")
    return float(parts[name].double() if name == MULTIPLIER else 1 / parts[name].double())
