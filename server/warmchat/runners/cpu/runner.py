"""The fused CPU runner: quantised weights, float16 pages, and one compiled call for each step."""

from collections.abc import Sequence

import numba
import numpy as np

from warmchat.cache.hybrid import HybridCache, split_memory
from warmchat.cache.interface import Cache
from warmchat.cache.paged import PagedCache
from warmchat.cache.types import StatePlan
from warmchat.runners.batch import FlatBatch, flatten
from warmchat.runners.cpu.attention_plan import SPARE_PARTIALS, plan_attention
from warmchat.runners.cpu.emitter import padded
from warmchat.runners.cpu.kernels.layout import Batch, Floats, Model, aligned_zeros, new_scratch
from warmchat.runners.cpu.kernels.step import run_step
from warmchat.runners.cpu.kernels.target import BLOCK, HOST, PAGE
from warmchat.runners.cpu.kernels.thread_pool import ThreadPool
from warmchat.runners.cpu.kernels.tiles.compiler import compile_formats
from warmchat.runners.cpu.kernels.work_queue import new_work_queue
from warmchat.runners.cpu.packed_weights import PackedModel
from warmchat.runners.cpu.pages import FusedPages, kv_starts
from warmchat.runners.cpu.program import rope_frequencies
from warmchat.runners.cpu.recurrent_program import slot_floats
from warmchat.runners.cpu.states import FusedStates
from warmchat.runners.interface import HostOutput, Segment, StepOutput, TreeRunner

TOUCHED_BYTES = 128 << 20  # of the pool, at the start


class FusedRunner(TreeRunner):
    name = "fused"
    device = "cpu"
    step_tokens = 256
    shared_step_tokens = 64

    def __init__(self, packed: PackedModel, precision: str, threads: int) -> None:
        self.precision = precision
        self._packed, self._spec = packed, (spec := packed.spec)
        self._page_values = kv_starts(spec)[-1]
        self.token_bytes = 2 * self._page_values // PAGE  # in float16
        self.state_bytes = slot_floats(spec) * 4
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
            pool=aligned_zeros((1, self._page_values), np.uint16),
            states=aligned_zeros((1, slot_floats(spec)), np.float32),
        )
        tokens = self.step_tokens
        self._scratch = new_scratch(packed.operations, len(spec.ropes), tokens, tokens + SPARE_PARTIALS, threads)
        # Calling the compiled function itself saves Numba from working out the types of these tuples at every step.
        batch = self._kernel_batch(flatten([Segment([0], 0, [0], states=StatePlan(0, {}))], PAGE))
        example = (self._model, batch, self._scratch, new_work_queue(threads), 0)
        self._run_step = run_step.compile(tuple(map(numba.typeof, example)))  # type: ignore[attr-defined]
        self._threads = ThreadPool(threads)

    def open_cache(self, memory: int) -> Cache:
        pages, slots = split_memory(memory, self.token_bytes * PAGE, self.state_bytes)
        pool = aligned_zeros((pages, self._page_values), np.uint16)
        # Page faults would otherwise double the wait of the first session that is restored from disk.
        pool[: min(self._spec.max_positions, TOUCHED_BYTES // self.token_bytes) // PAGE] = 0
        states = aligned_zeros((slots, self.state_bytes // 4), np.float32)
        self._model = self._model._replace(pool=pool, states=states)
        kv = self._pages = FusedPages(pool, self._spec, self._packed.digest)
        return HybridCache(pages, kv, slots, FusedStates(states, kv.layout)) if slots else PagedCache(pages, kv)

    def rope_variant(self, length: int) -> int:
        return self._spec.rope_variant(length)

    def submit(self, batch: Sequence[Segment]) -> StepOutput:
        flat = flatten(batch, PAGE)
        if len(flat.tokens) > self.step_tokens:
            raise ValueError(f"a step takes at most {self.step_tokens} tokens, got {len(flat.tokens)}")
        arrays = self._kernel_batch(flat)
        self._threads.run(self._run_step, self._model, arrays, self._scratch)
        return HostOutput(arrays.logits.reshape(-1, padded(self.vocabulary))[:, : self.vocabulary])

    def takes_leaves(self, start: int, end: int) -> bool:
        """A recurrent state follows one path, and a leaf must share a softmax with the position that it stands for."""
        return not self.state_bytes and start // BLOCK == (end - 1) // BLOCK

    def move_kv(self, pages: Sequence[int], source: int, target: int) -> None:
        self._pages.copy_token(*(pages[at // PAGE] * PAGE + at % PAGE for at in (source, target)))

    def close(self) -> None:
        self._threads.close()

    def _kernel_batch(self, flat: FlatBatch) -> Batch:
        attention = plan_attention(flat)
        if self.state_bytes:
            flat.add_states(len(self._model.states))
        lags = np.zeros(len(flat.tokens), np.int64)
        for index, lag in flat.lags.items():
            lags[index] = lag
        return Batch(
            hidden=self._embed(flat).reshape(-1),
            layer_inputs=self._layer_inputs(flat),
            rope_positions=np.array(flat.rope_positions, np.int64),
            rope_variants=np.array(flat.rope_variants, np.int64),
            slots=np.array(flat.slots, np.int64),
            lags=lags,
            segment_starts=np.array([*flat.token_starts, len(flat.tokens)], np.int64),
            state_sources=np.array(flat.state_sources, np.int64),
            state_targets=np.array(flat.state_targets, np.int64),
            partial_starts=np.array(attention.partial_starts, np.int64),
            items=np.array(attention.items, np.int64),
            pages=np.array(flat.page_tables, np.int64) * self._model.pool.shape[1],
            logits_indices=np.array(flat.logits_indices, np.int64),
            logits=np.empty(len(flat.logits_indices) * padded(self.vocabulary), np.float32),
        )

    def _layer_inputs(self, flat: FlatBatch) -> Floats:
        table, inputs = self._packed.layer_inputs, self._spec.layer_inputs
        if not (table and inputs):
            return np.zeros((0, 0), np.float32)
        return table.rows(flat.tokens) * np.float32(inputs.width**0.5)

    def _embed(self, flat: FlatBatch) -> Floats:
        hidden = self._packed.embeddings.rows(flat.tokens)
        hidden *= self._spec.embedding_scale
        for index, embedding in flat.embeddings.items():
            hidden[index] = embedding
        hidden *= self._spec.input_scale
        return hidden
