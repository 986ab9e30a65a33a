"""What becomes of each ggml tensor type: it is kept as floats, run natively, widened to 8 bits, or refused."""

import math
from collections import Counter

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, LlamaFileType, dequantize

from warmchat.models.quantise.gpu_format import gpu_format
from warmchat.models.quantise.weight_format import INT8, WeightFormat
from warmchat.models.weights.gguf.blocks import NATIVE_TYPES
from warmchat.models.weights.gguf.file import GgufFile
from warmchat.models.weights.gguf.header import TensorEntry

FLOAT_TYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}


def is_widened(kind: GGMLQuantizationType) -> bool:
    return kind not in FLOAT_TYPES and kind not in NATIVE_TYPES


def widened_types(file: GgufFile) -> list[str]:
    """Raises `ValueError` if the file has a type that cannot be read at all."""
    kinds = sorted({entry.type for entry in file.tensors.values() if is_widened(entry.type)})
    for kind in kinds:
        try:
            dequantize(np.zeros((1, GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
        except NotImplementedError:
            raise ValueError(
                f"it has tensors of type {kind.name}, which the gguf package cannot dequantise: use another file"
            ) from None
    return [kind.name for kind in kinds]


def loaded_size(entry: TensorEntry) -> int:
    if entry.type in FLOAT_TYPES:
        return entry.size
    return int(math.prod(entry.shape) * _format(entry).bits_per_weight / 8)


def gpu_size(entry: TensorEntry) -> int:
    if entry.type in FLOAT_TYPES:
        return 2 * math.prod(entry.shape)
    return int(math.prod(entry.shape) * gpu_format(_format(entry)).bits_per_weight / 8)


def _format(entry: TensorEntry) -> WeightFormat:
    return INT8 if is_widened(entry.type) else NATIVE_TYPES[entry.type].format


def quantisation_label(file: GgufFile) -> str:
    """The name of the mix that the file declares, such as Q4_K_M, or else of the type that takes the most bytes."""
    declared = file.metadata.get("general.file_type")
    if isinstance(declared, int) and declared in set(LlamaFileType) - {LlamaFileType.GUESSED}:
        return LlamaFileType(declared).name.partition("_")[2]
    sizes: Counter[str] = Counter()
    for entry in file.tensors.values():
        sizes[entry.type.name] += entry.size
    return sizes.most_common(1)[0][0]
