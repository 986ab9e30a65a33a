"""MXFP4, in which gpt-oss stores its experts: 4-bit floats, with a power of two for each 32 of them."""

import numpy as np
import torch
from numpy.typing import NDArray

from warmchat.errors import StartupError, Unsuitable
from warmchat.models.quantise.quantised import QuantisedMatrix
from warmchat.models.quantise.weight_format import WeightFormat
from warmchat.models.weights.config import ModelConfig
from warmchat.models.weights.experts import GATE_UP, as_parameter, rows_with_gates_first
from warmchat.models.weights.safetensors import SafetensorsReader

METHOD = "mxfp4"  # in a quantization_config
BLOCKS, SCALES = "_blocks", "_scales"  # end the names of a parameter's two tensors in safetensors
TWICE_THE_VALUES = (0, 1, 2, 3, 4, 6, 8, 12)  # of the positive codes, which makes them integers
ZERO = max(TWICE_THE_VALUES)  # levels below 128 take the quicker product on AVX2
MXFP4 = WeightFormat(
    4, 32, 32, zero=ZERO, levels=tuple(ZERO + sign * value for sign in (1, -1) for value in TWICE_THE_VALUES)
)
EXPONENT_BIAS = 128  # one more than the format's own, which halves the values again
LARGEST_EXPONENT = 15  # of a float16


class Mxfp4Reader(SafetensorsReader):
    @property
    def gpu_bytes(self) -> int:
        return int(self.stored_bytes * (5 / 4.25))  # bits for a weight: on a GPU, and in the files

    def read(self, name: str) -> torch.Tensor:
        if not (packed := self._experts(name)):
            return super().read(name)
        return as_parameter(name, packed.dequantise(), self.config.skeleton.shapes[name], is_transposed=True)

    def stored(self, name: str) -> QuantisedMatrix | torch.Tensor:
        return self._experts(name) or self.floats(name)

    def _plain_name(self, key: str) -> str | None:
        return None if key.endswith(SCALES) else key.removesuffix(BLOCKS)

    def _estimate_bytes(self) -> int:
        """All but the experts are 16-bit floats."""
        skeleton = self.config.skeleton
        experts = sum(skeleton.size(name) for name, shape in skeleton.shapes.items() if len(shape) == 3)
        return int(experts * MXFP4.bits_per_weight / 8) + 2 * (skeleton.parameters - experts)

    def _experts(self, name: str) -> QuantisedMatrix | None:
        """A layer's experts, ordered as by `experts.as_matrix`. None for a tensor that is not in MXFP4."""
        if name + BLOCKS not in self._paths:
            return None
        if name + SCALES not in self._paths:
            raise StartupError(f"cannot load {self._folder}: its weights lack {name}{SCALES}")
        blocks, exponents = (self._read_key(name + ending).numpy() for ending in (BLOCKS, SCALES))
        count, outputs = blocks.shape[:2]  # of [expert, output, block, byte]
        codes = unpack_codes(blocks.reshape(count * outputs, -1))
        matrix = QuantisedMatrix(MXFP4, codes, scales_of(exponents).reshape(count * outputs, -1))
        return matrix.rows(rows_with_gates_first(count, outputs)) if name.endswith(GATE_UP) else matrix


def is_used_by(config: ModelConfig) -> bool:
    settings = config.quantization_config
    return config.quirks.has_mxfp4_experts and isinstance(settings, dict) and settings.get("quant_method") == METHOD


def unpack_codes(packed: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """From [output, byte] to [output, input]."""
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)


def scales_of(exponents: NDArray[np.uint8]) -> NDArray[np.float16]:
    """Exact down to 2**-24, and zero below that."""
    powers = exponents.astype(np.int32) - EXPONENT_BIAS
    if powers.max(initial=0) > LARGEST_EXPONENT:
        raise Unsuitable("an MXFP4 weight is too large for a float16 scale, or is not a number")
    return np.ldexp(np.float32(1), powers).astype(np.float16)
