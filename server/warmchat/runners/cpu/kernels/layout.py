"""The arguments of the fused step, and how their memory is laid out."""

import contextlib
import math
import mmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from warmchat.runners.cpu.kernels.target import ATTENTION_ROWS, BLOCK, GROUP, GROUP_BYTES, LANES, PAGE, PANEL

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]

HUGE_PAGE = 2 << 20

# The columns of `Rows.items`. An item is attention for some rows of one sequence over a range of its blocks.
FIRST_ROW, ROW_COUNT, FIRST_BLOCK, END_BLOCK, FIRST_PARTIAL, PARTIALS_PER_ROW, PAGE_TABLE = range(7)


class Shape(NamedTuple):
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int
    vocab: int  # rounded up to whole panels


class Model(NamedTuple):
    weights: NDArray[np.int8]  # per layer QKV, output, gate/up and down, then the head; see `pack_matrix`
    norms: Floats  # [2 * layers + 1, hidden]
    qkv_bias: Floats  # [layers, QKV outputs], or no columns
    head_norms: Floats  # [2 * layers, head_size] for queries and keys, or no columns
    windows: Ints  # [layers], the number of tokens that a query sees
    rotations: Floats  # [position, head_size]: cosines, then sines
    epsilon: float
    # float16 bits as [layer, page, KV head, keys then values]. Keys lie as [PAGE / PANEL, head_size, PANEL] and
    # values as [head_size / PANEL, PAGE, PANEL], so both products read their matrix in order.
    pool: NDArray[np.uint16]


class Rows(NamedTuple):
    """One step's tokens."""

    hidden: Floats  # flat [row, hidden]: embeddings on entry, then the residual stream
    positions: Ints
    slots: Ints  # page * PAGE + place in the page, or -1 to write nothing
    partial_starts: Ints  # row `i` owns the partial attention results from entry `i` to entry `i + 1`
    items: Ints
    pages: Ints  # all page tables, as offsets into one layer of the pool
    wanted: Ints  # rows whose logits are wanted
    logits: Floats  # flat [wanted, vocab]


class Scratch(NamedTuple):
    quantised: NDArray[np.int16]  # the next product's input, in rows of that product's width
    row_scales: Floats
    wide: Floats  # a product's output, in rows of that product's width
    queries: Floats  # [KV head, row, query head of that group, head_size]
    partials: Floats  # [partial, head]: weighted values, then the top score and the sum of weights, a vector each
    private: Floats  # [thread, room for one tile or row]


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros on huge pages where there are any. They take memory only once touched."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    raw = np.frombuffer(memory, np.uint8)
    skip = -raw.ctypes.data % HUGE_PAGE
    return raw[skip : skip + size].view(dtype).reshape(shape)


def new_pool(shape: Shape, pages: int) -> NDArray[np.uint16]:
    return aligned_zeros((shape.layers, pages, shape.kv_heads * 2 * PAGE * shape.head_size), np.uint16)


def new_scratch(shape: Shape, rows: int, partials: int, threads: int) -> Scratch:
    widest = max(shape.hidden, shape.mlp, (shape.heads + 2 * shape.kv_heads) * shape.head_size)
    private = max(widest, ATTENTION_ROWS * (BLOCK + shape.head_size + 2 * LANES))
    return Scratch(
        quantised=aligned_zeros((rows * widest,), np.int16),
        row_scales=np.zeros(rows, np.float32),
        wide=aligned_zeros((rows * widest,), np.float32),
        queries=aligned_zeros((rows * shape.heads * shape.head_size,), np.float32),
        partials=aligned_zeros((partials * shape.heads * (shape.head_size + 2 * LANES),), np.float32),
        private=aligned_zeros((threads, private), np.float32),
    )


def pack_matrix(matrix: Floats) -> NDArray[np.int8]:
    """Quantise `[outputs, inputs]` into the order in which `int8_tile` reads it.

    That order is: panel, group of inputs, then the group's weights as [pair of inputs, output, 2] and its scales.
    """
    padded = np.pad(matrix, ((0, -len(matrix) % PANEL), (0, 0)))
    groups = padded.reshape(len(padded) // PANEL, PANEL, -1, GROUP).transpose(0, 2, 1, 3)
    exact = np.abs(groups).max(axis=-1) / 127
    nearest = exact.astype(np.float16)
    # Never rounded down, or the largest weight would not fit, and never zero.
    scales = np.where((nearest < exact) | (nearest == 0), np.nextafter(nearest, np.float16(np.inf)), nearest)
    steps = np.rint(groups / scales[..., None].astype(np.float32)).astype(np.int8)
    paired = steps.reshape(*scales.shape, GROUP // 2, 2).transpose(0, 1, 3, 2, 4)
    packed = np.empty((*scales.shape[:2], GROUP_BYTES), np.int8)
    packed[..., : GROUP * PANEL] = paired.reshape(*scales.shape[:2], -1)
    packed[..., GROUP * PANEL :] = np.ascontiguousarray(scales).view(np.int8)
    return packed.reshape(-1)


def interleave(gate: Floats, up: Floats) -> Floats:
    """One matrix whose every panel holds matching gate and up outputs, so that a tile can apply the activation."""
    width = gate.shape[1]
    return np.stack([gate.reshape(-1, LANES, width), up.reshape(-1, LANES, width)], axis=1).reshape(-1, width)
