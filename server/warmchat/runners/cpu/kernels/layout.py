"""The arguments of the fused step, and how their memory is laid out."""

import contextlib
import math
import mmap
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from warmchat.runners.cpu.kernels.operations import ATTEND, ATTEND_TO_GROUPS, EXPERT_MATMUL, LOGITS
from warmchat.runners.cpu.kernels.target import ATTENTION_ROWS, BLOCK, LANES, MATMUL_ROWS, PAGE, PANEL

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Halves = NDArray[np.uint16]  # the bits of int16 codes, or of floats of that size

HUGE_PAGE = 2 << 20
ITEM_TOKENS = 48  # the most tokens in one item
CHANNELS = 256  # in one CONVOLVE task
BAND = 128  # tokens that meet every panel before the next tokens do, so that their rows stay in the L2 cache
MATMUL_ROOM = 2 * BAND * PANEL  # floats for a band's sums with a panel, or with an expert's two

# The columns of `Batch.items`. An item is attention for some tokens of one sequence over a range of its KV blocks.
FIRST_TOKEN, TOKEN_COUNT, FIRST_POSITION, FIRST_BLOCK, END_BLOCK, FIRST_PARTIAL, PARTIALS_PER_TOKEN, PAGE_TABLE = range(
    8
)
# The columns of `Scratch.groups`. A group is the rows that one expert multiplies.
EXPERT, FIRST_ROW, ROW_COUNT = range(3)
# The columns of `Scratch.query_rows`. A query sees the positions from FIRST_SEEN to OWN_PLACE. OWN_SLOT is where the
# key of the latter lies, which is later for a leaf. PARTIAL is the index of the query's partial result.
FIRST_SEEN, OWN_PLACE, OWN_SLOT, PARTIAL = range(4)
# A softmax's statistics, a vector each: the top score, each lane's sum of weights, the same once they are multiplied by
# their values' scales, and the step of those products' codes.
TOP, TOTAL, MASS, STEP, ROW_STATISTICS = range(0, 5 * LANES, LANES)

# Where the parts of a thread's private memory begin while ATTENTION_ROWS queries attend to one block.
BLOCK_KEY_SCALES, BLOCK_VALUE_SCALES = 0, BLOCK
STATISTICS = 2 * BLOCK  # [query, statistic]
SCORES = STATISTICS + ATTENTION_ROWS * ROW_STATISTICS  # [query, key]: int32 dot products, then scores, then weights
WEIGHTS = SCORES + ATTENTION_ROWS * BLOCK  # [query, key]: the weights' int16 codes
SUMS = WEIGHTS + ATTENTION_ROWS * BLOCK // 2  # [element / BLOCK, query, BLOCK]: int32 sums of weighted values


class Model(NamedTuple):
    operations: NDArray[np.void]  # see `operations.py`
    formats: NDArray[np.void]  # see `tiles/compiler.py`
    weights: NDArray[np.uint8]  # every matrix, in order of use; see `tiles/layout.py`
    input_orders: Ints  # of the matrices that take their inputs in another order, end to end
    vectors: Floats  # every norm's gains and every bias, end to end
    frequencies: Floats  # [RoPE table, RoPE variant, pair of rotated elements]
    rope_axes: Ints  # [RoPE table, pair]: which of a token's positions it turns by
    growth_rate: float  # see `QueryGrowth`
    growth_period: int
    pool: Halves  # [page, each layer's part]; see `LayerKv`
    states: Floats  # [slot, each layer's part]


class Batch(NamedTuple):
    """One step's tokens."""

    hidden: Floats  # flat [token, hidden]: embeddings on entry, then the residual stream
    layer_inputs: Floats  # [token, the input of each layer]; see `layer_inputs.py`
    rope_positions: Ints  # [token, axis]
    rope_variants: Ints
    slots: Ints  # page * PAGE + place in the page, or -1 to write nothing
    lags: Ints  # how far a leaf's position lies before its slot, in the same block; 0 for any other token
    leads: Ints  # how many later tokens of its span a token sees
    segment_starts: Ints  # segment `i` has the tokens from entry `i` to entry `i + 1`
    state_sources: Ints  # each segment's slot of recurrent state, or NO_STATE to start from zeros
    state_targets: Ints  # the slot for the state after each token, or NO_STATE
    partial_starts: Ints  # token `i` owns the partial attention results from entry `i` to entry `i + 1`
    items: Ints
    pages: Ints  # all page tables, as offsets into the pool
    index_places: Ints  # for an indexer: each token's position, and where its page table begins
    index_scores: Floats  # [token, group of tokens]
    logits_indices: Ints  # tokens whose logits are wanted
    logits: Floats  # flat [logits index, vocabulary rounded up to whole panels]


class KvBlock(NamedTuple):
    """One KV head's keys and values in a block of tokens, in the order that attention multiplies."""

    keys: Halves
    values: Halves
    pages: Ints  # where each page begins in both
    is_int8: int  # 1 if each of their elements holds two codes


class Scratch(NamedTuple):
    records: NDArray[np.uint8]  # the next matmul's input; see `tiles/layout.py`
    product: Floats  # the last matmul's output, a row for each token
    rotations: Floats  # [RoPE table, token, cosines then sines]
    queries: Halves  # codes, flat [KV head, token, query head of that group, head_size]
    query_scales: Floats  # [query, part]; a latent query has two parts
    query_rows: Ints  # [thread, query of its item, column]
    partials: Floats  # [partial, head]: weighted values, then TOP and TOTAL
    choices: Ints  # [token, rank]: the chosen expert, and once they are grouped, the row that it multiplies
    choice_weights: Floats  # [token, rank], and then the weight of the shared MLP
    expert_rows: Ints  # one for each expert, while they are being grouped
    groups: Ints
    expert_product: Floats  # the last EXPERT_MATMUL's output
    streams: Floats  # [token, all the residual streams]
    normed_streams: Floats
    stream_shares: Floats  # [token, stream]: what a block's output is multiplied by as it joins that stream
    chosen_groups: Ints  # [token, group that it sees]: its page's offset in the pool, plus its place in that page
    gathered: Halves  # [thread, keys or values, one block of them as attention reads them]
    gathered_pages: Ints  # where each page begins in that block
    private: Floats  # [thread, room for a band's sums or a tile, one panel of a head's state, or one token's row twice]


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros on huge pages where there are any. They take memory only once touched."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if sys.platform == "win32":
        memory = mmap.mmap(-1, size + HUGE_PAGE)
    else:
        memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    raw = np.frombuffer(memory, np.uint8)
    skip = -raw.ctypes.data % HUGE_PAGE
    return raw[skip : skip + size].view(dtype).reshape(shape)


def new_scratch(operations: NDArray[np.void], ropes: int, tokens: int, partials: int, threads: int) -> Scratch:
    stored = operations[operations["epilogue"] != LOGITS]
    widest = int(max(stored["inputs"].max(), stored["result_width"].max()))  # of the rows that are read or stored
    by_expert = operations[operations["kind"] == EXPERT_MATMUL]
    experts, chosen, expert_width = _most(by_expert, "experts"), _most(by_expert, "chosen"), _most(by_expert, "outputs")
    expert_values = (tokens * chosen + experts * MATMUL_ROWS) * expert_width
    attending = operations[np.isin(operations["kind"], (ATTEND, ATTEND_TO_GROUPS))]
    heads, head_size = _most(attending, "heads"), -(-_most(attending, "key_size") // PANEL) * PANEL
    history = int((operations["taps"] * operations["dilation"]).max())
    tile, state_panel = SUMS + ATTENTION_ROWS * (head_size + BLOCK), _most(operations, "key_size") * PANEL
    private = max(2 * widest, heads * head_size, tile, state_panel, history * CHANNELS, MATMUL_ROOM)
    with_streams = operations[operations["streams"] > 0]
    return Scratch(
        records=aligned_zeros((max(tokens * widest, expert_values) * 4,), np.uint8),  # the largest are float32
        product=aligned_zeros((tokens * widest,), np.float32),
        choices=np.zeros((tokens, chosen), np.int64),
        choice_weights=np.zeros((tokens, chosen + 1), np.float32),
        expert_rows=np.zeros(experts, np.int64),
        groups=np.zeros((experts, 3), np.int64),
        expert_product=aligned_zeros((expert_values,), np.float32),
        rotations=aligned_zeros((ropes, tokens, head_size), np.float32),
        queries=aligned_zeros((tokens * heads * head_size,), np.uint16),
        query_scales=np.zeros((tokens * heads, 2), np.float32),
        query_rows=np.zeros((threads, ITEM_TOKENS * heads, 4), np.int64),
        partials=aligned_zeros((partials * heads * (head_size + 2 * LANES),), np.float32),
        streams=aligned_zeros((tokens, _most(with_streams, "inputs")), np.float32),
        normed_streams=aligned_zeros((tokens, _most(with_streams, "inputs")), np.float32),
        stream_shares=np.zeros((tokens, _most(operations, "streams")), np.float32),
        chosen_groups=np.zeros((tokens, _most(attending, "chosen") + PAGE), np.int64),
        gathered=aligned_zeros((threads, 2, BLOCK * head_size), np.uint16),
        gathered_pages=np.arange(0, BLOCK, PAGE, dtype=np.int64) * head_size,
        private=aligned_zeros((threads, private), np.float32),
    )


def _most(operations: NDArray[np.void], field: str) -> int:
    return int(operations[field].max(initial=0))
