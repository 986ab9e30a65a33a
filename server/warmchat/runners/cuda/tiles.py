"""Chooses the kernels' tiles: large ones for a card like the H100, and smaller ones where those do not fit.

Triton refuses a kernel that needs more shared memory than the device has. The estimates here are upper bounds, which
`test_compiling.py` holds against the compiler for each generation of card.
"""

from typing import NamedTuple

from warmchat.models.quantise.gpu_format import GpuFormat
from warmchat.runners.cuda.gpu import HOPPER, Gpu

NARROW, WIDE, TALL = 16, 64, 128  # queries in one attention item: for decoding, short extends and prompts
AMPERE = 80


class AttentionTile(NamedTuple):
    keys: int
    warps: int
    stages: int


class MatmulTile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


class MatvecTile(NamedTuple):
    outputs: int
    inputs: int
    warps: int


def _buffers(gpu: Gpu, stages: int) -> int:
    """How many copies of a tile a pipeline holds."""
    return stages if gpu.capability >= HOPPER else max(1, stages - 1)


def _operand_bytes(gpu: Gpu, element_bytes: int) -> int:
    """Before Ampere, Triton multiplies in float32."""
    return element_bytes if gpu.capability >= AMPERE else 4


def _attention_fits(gpu: Gpu, height: int, head: int, element_bytes: int, keys: int, stages: int) -> bool:
    operands = (height + 2 * keys * _buffers(gpu, stages)) * head * _operand_bytes(gpu, element_bytes)
    return operands + 4 * height * keys + 1024 <= gpu.shared_memory


def tallest_item(gpu: Gpu, head: int, element_bytes: int) -> int:
    """The most queries in an attention item. Their results must also fit in registers."""
    for height, widest_head_bytes in ((TALL, 256), (WIDE, 512)):
        if head * element_bytes <= widest_head_bytes and _attention_fits(gpu, height, head, element_bytes, 32, 2):
            return height
    return NARROW


def attention_tile(gpu: Gpu, height: int, head: int, element_bytes: int) -> AttentionTile:
    warps, most_keys = 8 if height * head > 8192 else 4, max(16, min(64, (16 << 10) // (head * element_bytes)))
    for keys, stages in ((most_keys, 3), (most_keys, 2), (max(16, most_keys // 2), 2)):
        if _attention_fits(gpu, height, head, element_bytes, keys, stages):
            return AttentionTile(keys, warps, stages)
    return AttentionTile(16, warps, 1)


def matvec_tile(inputs: int, bits: int) -> MatvecTile:
    """Each thread takes 16 bytes of each of the tile's rows."""
    warp_inputs = 32 * 128 // bits
    warps = next((count for count in (4, 2) if -inputs % (count * warp_inputs) <= inputs // 8), 1)
    return MatvecTile(8, warps * warp_inputs, warps)


def matmul_tile(gpu: Gpu, rows: int, format: GpuFormat, element_bytes: int) -> MatmulTile:
    """`rows` is how many multiply one matrix, or for experts how many are expected to."""
    is_float = not format.group
    height = next((size for size in (16, 32, 64) if rows <= size), 128)
    inputs, stages = 64 if is_float else 128, 4 if is_float else 3
    operand = _operand_bytes(gpu, element_bytes)
    while True:
        outputs = 128 if height == 128 else 64
        weight_bytes = outputs * inputs * (operand if is_float or operand == 4 else len(format.planes))
        needed = (height * inputs * operand + weight_bytes) * _buffers(gpu, stages) + 4 * height * outputs
        if needed <= gpu.shared_memory or (height, stages) == (16, 2):
            return MatmulTile(height, outputs, inputs, 8 if height == 128 else 4, stages)
        height, stages = (height, stages - 1) if stages > 2 else (height // 2, stages)
