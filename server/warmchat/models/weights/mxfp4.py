"""MXFP4, in which gpt-oss stores its experts: 4-bit floats, with a power of two for each 32 of them."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmchat.errors import StartupError, Unsuitable
from warmchat.models.files import folder as files
from warmchat.models.quantise.quantised import QuantisedMatrix
from warmchat.models.quantise.weight_format import WeightFormat
from warmchat.models.reference.skeleton import Skeleton
from warmchat.models.weights.experts import GATE_UP, rows_with_gates_first

METHOD = "mxfp4"  # in a quantization_config
BLOCKS, SCALES = "_blocks", "_scales"  # end the names of a parameter's two tensors in safetensors
TWICE_THE_VALUES = (0, 1, 2, 3, 4, 6, 8, 12)  # of the positive codes, which makes them integers
MXFP4 = WeightFormat(
    4, 32, 32, zero=128, levels=tuple(128 + sign * value for sign in (1, -1) for value in TWICE_THE_VALUES)
)
EXPONENT_BIAS = 128  # one more than the format's own, which halves the values again
LARGEST_EXPONENT = 15  # of a float16


def is_used_by(config: Any) -> bool:
    settings = getattr(config, "quantization_config", None)
    return config.model_type == "gpt_oss" and isinstance(settings, dict) and settings.get("quant_method") == METHOD


def estimate_bytes(skeleton: Skeleton) -> int:
    """The size of the weight files, in which all but the experts are 16-bit floats."""
    experts = sum(skeleton.size(name) for name, shape in skeleton.shapes.items() if len(shape) == 3)
    return int(experts * MXFP4.bits_per_weight / 8) + 2 * (skeleton.parameters - experts)


def scales_of(exponents: NDArray[np.uint8]) -> NDArray[np.float16]:
    """Exact down to 2**-24, and zero below that."""
    powers = exponents.astype(np.int32) - EXPONENT_BIAS
    if powers.max(initial=0) > LARGEST_EXPONENT:
        raise Unsuitable("an MXFP4 weight is too large for a float16 scale, or is not a number")
    return np.ldexp(np.float32(1), powers).astype(np.float16)


def read_experts(folder: Path, key: str) -> QuantisedMatrix:
    """`key` names a tensor of [expert, output, block, byte]. The result is ordered as by `experts.as_matrix`."""
    parameter, stored = key.removesuffix(BLOCKS), files.stored_tensors(folder)
    if parameter + SCALES not in stored:
        raise StartupError(f"cannot load {folder}: its weights lack {parameter}{SCALES}")
    blocks, exponents = (files.read_tensor(stored[each], each).numpy() for each in (key, parameter + SCALES))
    count, outputs = blocks.shape[:2]
    codes = np.stack([blocks & 15, blocks >> 4], axis=-1).reshape(count * outputs, -1)
    matrix = QuantisedMatrix(MXFP4, codes, scales_of(exponents).reshape(count * outputs, -1))
    return matrix.rows(rows_with_gates_first(count, outputs)) if parameter.endswith(GATE_UP) else matrix
