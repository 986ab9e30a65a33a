"""The fused CPU runner: int8 weights, float16 pages, and one compiled call a step."""

from collections.abc import Sequence

import numba
import numpy as np

from warmchat.cache.interface import Cache
from warmchat.cache.paged import PagedCache
from warmchat.runners.cpu.kernels.layout import Floats, Model, Rows, new_pool, new_scratch
from warmchat.runners.cpu.kernels.step import run_step
from warmchat.runners.cpu.kernels.target import BLOCK, PAGE
from warmchat.runners.cpu.kernels.thread_pool import ThreadPool
from warmchat.runners.cpu.kernels.work_queue import new_work_queue
from warmchat.runners.cpu.packed_weights import PackedModel
from warmchat.runners.cpu.pages import FusedPages
from warmchat.runners.interface import HostOutput, Segment, StepOutput

ITEM_ROWS = 20  # rows in one attention task
SPARE_PARTIALS = 512  # room for short segments to make each block a task of its own
TABLE_SLICE = 4096  # positions worked out at a time, which bounds the memory used
TOUCHED_BYTES = 128 << 20  # of the pool, at the start


def _rotations(packed: PackedModel, positions: int) -> Floats:
    frequencies, scale = packed.small["frequencies"], packed.small["rope_scale"]
    table = np.empty((positions, 2 * len(frequencies)), np.float32)
    for first in range(0, positions, TABLE_SLICE):
        rows = table[first : first + TABLE_SLICE]
        angles = np.outer(np.arange(first, first + len(rows), dtype=np.float32), frequencies).astype(np.float64)
        rows[:] = np.hstack([np.cos(angles), np.sin(angles)]) * scale
    return table


class FusedRunner:
    name = "fused"
    device = "cpu"
    precision = "int8"
    step_tokens = 256
    shared_step_tokens = 64

    def __init__(self, packed: PackedModel, context: int, threads: int) -> None:
        shape, small = packed.shape, packed.small
        self.token_bytes = shape.layers * shape.kv_heads * shape.head_size * 2 * 2
        self.vocabulary = len(packed.embeddings)
        self._packed, self._shape, self._context = packed, shape, context
        self._model = Model(
            weights=packed.weights,
            norms=small["norms"],
            qkv_bias=small["qkv_bias"],
            head_norms=small["head_norms"],
            windows=small["windows"],
            rotations=_rotations(packed, 1),
            epsilon=float(small["epsilon"]),
            pool=new_pool(shape, 1),
        )
        self._scratch = new_scratch(shape, self.step_tokens, self.step_tokens + SPARE_PARTIALS, threads)
        # Calling the compiled function itself spares Numba working out the types of these tuples at every step.
        example = (shape, self._model, self._rows([Segment([0], 0, [0])]), self._scratch, new_work_queue(threads), 0)
        self._run_step = run_step.compile(tuple(map(numba.typeof, example)))  # type: ignore[attr-defined]
        self._threads = ThreadPool(threads)

    def open_cache(self, memory: int) -> Cache:
        pages = memory // (self.token_bytes * PAGE)
        rotations = _rotations(self._packed, min(self._context, pages * PAGE))
        pool = new_pool(self._shape, pages)
        # Page faults would otherwise double the wait of the first session that is restored from disk.
        pool[:, : min(self._context, TOUCHED_BYTES // self.token_bytes) // PAGE] = 0
        self._model = self._model._replace(pool=pool, rotations=rotations)
        return PagedCache(pages, FusedPages(pool, self._shape))

    def rope_variant(self, length: int) -> int:
        return 0

    def submit(self, batch: Sequence[Segment]) -> StepOutput:
        rows = self._rows(batch)
        self._threads.run(self._run_step, self._shape, self._model, rows, self._scratch)
        return HostOutput(rows.logits.reshape(-1, self._shape.vocab)[:, : self.vocabulary])

    def close(self) -> None:
        self._threads.close()

    def _rows(self, batch: Sequence[Segment]) -> Rows:
        tokens = [token for segment in batch for token in segment.tokens]
        if len(tokens) > self.step_tokens:
            raise ValueError(f"a step takes at most {self.step_tokens} tokens, got {len(tokens)}")
        hidden = self._packed.embeddings[tokens].astype(np.float32)
        positions: list[int] = []
        slots: list[int] = []
        pages: list[int] = []
        wanted: list[int] = []
        items: list[tuple[int, ...]] = []
        partial_starts, spare = [0], SPARE_PARTIALS
        for segment in batch:
            # The kernels check no bounds.
            if segment.end > min(len(segment.pages) * PAGE, len(self._model.rotations)):
                raise ValueError(f"position {segment.end} lies beyond the sequence's pages or the context")
            row, count, partial, table = len(positions), len(segment.tokens), partial_starts[-1], len(pages)
            span = range(segment.start, segment.end)
            positions += span
            slots += [-1 if segment.read_only else segment.pages[at // PAGE] * PAGE + at % PAGE for at in span]
            pages += segment.pages
            wanted += range(row + count - segment.logits, row + count)
            for index, embedding in segment.embeddings.items():
                hidden[row + index] = embedding
            blocks = -(-segment.end // BLOCK)
            if count <= ITEM_ROWS and count * blocks <= spare:
                spare -= count * blocks
                items += [(row, count, block, block + 1, partial + block, blocks, table) for block in range(blocks)]
                partial_starts += range(partial + blocks, partial + count * blocks + 1, blocks)
                continue
            for first in range(0, count, ITEM_ROWS):
                height = min(ITEM_ROWS, count - first)
                end_block = -(-(span[first] + height) // BLOCK)
                items.append((row + first, height, 0, end_block, partial + first, 1, table))
            partial_starts += range(partial + 1, partial + count + 1)
        return Rows(
            hidden=hidden.reshape(-1),
            positions=np.array(positions, np.int64),
            slots=np.array(slots, np.int64),
            partial_starts=np.array(partial_starts, np.int64),
            items=np.array(items, np.int64),
            pages=np.array(pages, np.int64) * self._model.pool.shape[2],
            wanted=np.array(wanted, np.int64),
            logits=np.empty(len(wanted) * self._shape.vocab, np.float32),
        )
