"""The arguments of the fused step, and how their memory is laid out."""

import contextlib
import math
import mmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from warmchat.runners.cpu.kernels.operations import ATTEND, EXPERT_MATMUL, LOGITS
from warmchat.runners.cpu.kernels.target import ATTENTION_ROWS, BLOCK, LANES, MATMUL_ROWS, PANEL

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]

HUGE_PAGE = 2 << 20

# The columns of `Batch.items`. An item is attention for some tokens of one sequence over a range of its KV blocks.
FIRST_TOKEN, TOKEN_COUNT, FIRST_POSITION, FIRST_BLOCK, END_BLOCK, FIRST_PARTIAL, PARTIALS_PER_TOKEN, PAGE_TABLE = range(
    8
)
# The columns of `Scratch.groups`. A group is the rows that one expert multiplies.
EXPERT, FIRST_ROW, ROW_COUNT = range(3)


class Model(NamedTuple):
    operations: NDArray[np.void]  # see `operations.py`
    formats: NDArray[np.void]  # see `tiles/compiler.py`
    weights: NDArray[np.uint8]  # every matrix, in order of use; see `tiles/layout.py`
    input_orders: Ints  # of the matrices that take their inputs in another order, end to end
    vectors: Floats  # every norm's gains and every bias, end to end
    frequencies: Floats  # [RoPE table, RoPE variant, pair of rotated elements]
    epsilon: float
    growth_rate: float  # see `QueryGrowth`
    growth_period: int
    # float16 bits as [page, layer, KV head, keys then values]. Keys lie as [PAGE / PANEL, head_size, PANEL] and
    # values as [head_size / PANEL, PAGE, PANEL], so both matmuls read their matrix in order.
    pool: NDArray[np.uint16]
    states: Floats  # [slot, the state of each recurrent layer]


class Batch(NamedTuple):
    """One step's tokens."""

    hidden: Floats  # flat [token, hidden]: embeddings on entry, then the residual stream
    layer_inputs: Floats  # [token, the input of each layer]; see `layer_inputs.py`
    rope_positions: Ints
    rope_variants: Ints
    slots: Ints  # page * PAGE + place in the page, or -1 to write nothing
    lags: Ints  # how far a leaf's position lies before its slot, in the same block; 0 for any other token
    segment_starts: Ints  # segment `i` has the tokens from entry `i` to entry `i + 1`
    state_sources: Ints  # each segment's slot of recurrent state, or NO_STATE to start from zeros
    state_targets: Ints  # the slot for the state after each token, or NO_STATE
    partial_starts: Ints  # token `i` owns the partial attention results from entry `i` to entry `i + 1`
    items: Ints
    pages: Ints  # all page tables, as offsets into the pool
    logits_indices: Ints  # tokens whose logits are wanted
    logits: Floats  # flat [logits index, vocabulary rounded up to whole panels]


class Scratch(NamedTuple):
    records: NDArray[np.uint8]  # the next matmul's input; see `tiles/layout.py`
    product: Floats  # the last matmul's output, a row for each token
    rotations: Floats  # [RoPE table, token, cosines then sines]
    queries: Floats  # [KV head, token, query head of that group, head_size]
    partials: Floats  # [partial, head]: weighted values, then the top score and the sum of weights, a vector each
    choices: Ints  # [token, rank]: the chosen expert, and once they are grouped, the row that it multiplies
    choice_weights: Floats  # [token, rank], and then the weight of the shared MLP
    expert_rows: Ints  # one for each expert, while they are being grouped
    groups: Ints
    expert_product: Floats  # the last EXPERT_MATMUL's output
    private: Floats  # [thread, room for one tile, one panel of a head's state, or one token's row twice]


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros on huge pages where there are any. They take memory only once touched."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    raw = np.frombuffer(memory, np.uint8)
    skip = -raw.ctypes.data % HUGE_PAGE
    return raw[skip : skip + size].view(dtype).reshape(shape)


def new_scratch(operations: NDArray[np.void], ropes: int, tokens: int, partials: int, threads: int) -> Scratch:
    stored = operations[operations["epilogue"] != LOGITS]
    widest = int(max(stored["inputs"].max(), stored["result_width"].max()))  # of the rows that are read or stored
    experts, chosen, key_size = (int(operations[field].max()) for field in ("experts", "chosen", "key_size"))
    expert_width = int(operations[operations["kind"] == EXPERT_MATMUL]["outputs"].max(initial=0))
    expert_values = (tokens * chosen + experts * MATMUL_ROWS) * expert_width
    attending = operations[operations["kind"] == ATTEND]
    heads, head_size = int(attending["heads"].max()), int(attending["key_size"].max())
    private = max(2 * widest, ATTENTION_ROWS * (BLOCK + head_size + 2 * LANES), key_size * PANEL)
    return Scratch(
        records=aligned_zeros((max(tokens * widest, expert_values) * 4,), np.uint8),  # the largest are float32
        product=aligned_zeros((tokens * widest,), np.float32),
        choices=np.zeros((tokens, chosen), np.int64),
        choice_weights=np.zeros((tokens, chosen + 1), np.float32),
        expert_rows=np.zeros(experts, np.int64),
        groups=np.zeros((experts, 3), np.int64),
        expert_product=aligned_zeros((expert_values,), np.float32),
        rotations=aligned_zeros((ropes, tokens, head_size), np.float32),
        queries=aligned_zeros((tokens * heads * head_size,), np.float32),
        partials=aligned_zeros((partials * heads * (head_size + 2 * LANES),), np.float32),
        private=aligned_zeros((threads, private), np.float32),
    )
