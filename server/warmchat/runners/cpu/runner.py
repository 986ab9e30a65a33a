"""The fused CPU runner: quantised weights, float16 pages, and one compiled call for each step."""

from collections.abc import Sequence

import numba
import numpy as np

from warmchat.cache.interface import Cache
from warmchat.cache.paged import PagedCache
from warmchat.runners.batch import FlatBatch, flatten
from warmchat.runners.cpu.attention_plan import SPARE_PARTIALS, plan_attention
from warmchat.runners.cpu.kernels.layout import Batch, Floats, Model, Shape, new_pool, new_scratch
from warmchat.runners.cpu.kernels.step import run_step
from warmchat.runners.cpu.kernels.target import HOST, PAGE
from warmchat.runners.cpu.kernels.thread_pool import ThreadPool
from warmchat.runners.cpu.kernels.tiles.compiler import compile_formats
from warmchat.runners.cpu.kernels.work_queue import new_work_queue
from warmchat.runners.cpu.packed_weights import PackedModel
from warmchat.runners.cpu.pages import FusedPages
from warmchat.runners.cpu.program import padded, rope_frequencies
from warmchat.runners.interface import HostOutput, Segment, StepOutput

TOUCHED_BYTES = 128 << 20  # of the pool, at the start


class FusedRunner:
    name = "fused"
    device = "cpu"
    step_tokens = 256
    shared_step_tokens = 64

    def __init__(self, packed: PackedModel, precision: str, threads: int) -> None:
        self.precision = precision
        self._packed, self._spec = packed, (spec := packed.spec)
        self._shape = shape = Shape(spec.hidden, spec.heads, spec.kv_heads, spec.head_size)
        self.token_bytes = len(spec.layers) * spec.kv_heads * spec.head_size * 2 * 2  # keys and values, in float16
        self.vocabulary = spec.vocabulary
        self._model = Model(
            operations=packed.operations,
            formats=compile_formats(packed.formats, HOST),
            weights=packed.weights,
            input_orders=packed.input_orders,
            vectors=packed.vectors,
            frequencies=rope_frequencies(spec),
            epsilon=float(spec.norm_epsilon),
            growth_rate=float(spec.query_growth.rate),
            growth_period=spec.query_growth.period,
            pool=new_pool(shape, len(spec.layers), 1),
        )
        widest, tokens = int(packed.operations["inputs"].max()), self.step_tokens
        self._scratch = new_scratch(shape, widest, len(spec.ropes), tokens, tokens + SPARE_PARTIALS, threads)
        # Calling the compiled function itself saves Numba from working out the types of these tuples at every step.
        batch = self._kernel_batch(flatten([Segment([0], 0, [0])], PAGE))
        example = (shape, self._model, batch, self._scratch, new_work_queue(threads), 0)
        self._run_step = run_step.compile(tuple(map(numba.typeof, example)))  # type: ignore[attr-defined]
        self._threads = ThreadPool(threads)

    def open_cache(self, memory: int) -> Cache:
        pages = memory // (self.token_bytes * PAGE)
        pool = new_pool(self._shape, len(self._spec.layers), pages)
        # Page faults would otherwise double the wait of the first session that is restored from disk.
        pool[:, : min(self._spec.max_positions, TOUCHED_BYTES // self.token_bytes) // PAGE] = 0
        self._model = self._model._replace(pool=pool)
        return PagedCache(pages, FusedPages(pool, self._shape, self._packed.key))

    def rope_variant(self, length: int) -> int:
        return self._spec.rope_variant(length)

    def submit(self, batch: Sequence[Segment]) -> StepOutput:
        flat = flatten(batch, PAGE)
        if len(flat.tokens) > self.step_tokens:
            raise ValueError(f"a step takes at most {self.step_tokens} tokens, got {len(flat.tokens)}")
        arrays = self._kernel_batch(flat)
        self._threads.run(self._run_step, self._shape, self._model, arrays, self._scratch)
        return HostOutput(arrays.logits.reshape(-1, padded(self.vocabulary))[:, : self.vocabulary])

    def close(self) -> None:
        self._threads.close()

    def _kernel_batch(self, flat: FlatBatch) -> Batch:
        attention = plan_attention(flat)
        return Batch(
            hidden=self._embed(flat).reshape(-1),
            rope_positions=np.array(flat.rope_positions, np.int64),
            rope_variants=np.array(flat.rope_variants, np.int64),
            slots=np.array(flat.slots, np.int64),
            partial_starts=np.array(attention.partial_starts, np.int64),
            items=np.array(attention.items, np.int64),
            pages=np.array(flat.page_tables, np.int64) * self._model.pool.shape[2],
            logits_indices=np.array(flat.logits_indices, np.int64),
            logits=np.empty(len(flat.logits_indices) * padded(self.vocabulary), np.float32),
        )

    def _embed(self, flat: FlatBatch) -> Floats:
        hidden = self._packed.embeddings.rows(flat.tokens)
        hidden *= self._spec.embedding_scale
        for index, embedding in flat.embeddings.items():
            hidden[index] = embedding
        hidden *= self._spec.input_scale
        return hidden
