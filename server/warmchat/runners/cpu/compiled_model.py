"""A packed model with its compiled step, which runs a batch through a table of operations."""

import numba
import numpy as np
from numpy.typing import NDArray

from warmchat.runners.batch import FlatBatch, flatten
from warmchat.runners.cpu.attention_plan import SPARE_PARTIALS, plan_attention
from warmchat.runners.cpu.kernels.layout import Batch, Floats, Model, new_scratch
from warmchat.runners.cpu.kernels.step import run_step
from warmchat.runners.cpu.kernels.target import HOST
from warmchat.runners.cpu.kernels.thread_pool import ThreadPool
from warmchat.runners.cpu.kernels.tiles.compiler import compile_formats
from warmchat.runners.cpu.kernels.work_queue import new_work_queue
from warmchat.runners.cpu.packed_weights import PackedModel
from warmchat.runners.cpu.pages import Halves
from warmchat.runners.cpu.program import rope_frequencies

STEP_TOKENS = 256


class CompiledModel:
    def __init__(self, packed: PackedModel, threads: ThreadPool) -> None:
        self.packed, self.spec, self.threads = packed, (spec := packed.spec), threads
        self.arrays = Model(
            operations=packed.operations,
            formats=compile_formats(packed.formats, HOST),
            weights=packed.weights,
            input_orders=packed.input_orders,
            vectors=packed.vectors,
            frequencies=rope_frequencies(spec),
            epsilon=float(spec.norm_epsilon),
            growth_rate=float(spec.query_growth.rate),
            growth_period=spec.query_growth.period,
            pool=np.zeros((0, 0), np.uint16),
            states=np.zeros((0, 0), np.float32),
        )
        partials = STEP_TOKENS + SPARE_PARTIALS
        self.scratch = new_scratch(packed.operations, len(spec.ropes), STEP_TOKENS, partials, threads.size)
        # Calling the compiled function itself saves Numba from working out the types of these tuples at every step.
        batch = self._kernel_batch(flatten([]), np.zeros(0, np.float32), None, 0)
        example = (self.arrays, batch, self.scratch, new_work_queue(threads.size), 0)
        self._run_step = run_step.compile(tuple(map(numba.typeof, example)))  # type: ignore[attr-defined]

    def use_memory(self, pool: Halves, states: Floats) -> None:
        self.arrays = self.arrays._replace(pool=pool, states=states)

    def run(
        self, operations: NDArray[np.void], flat: FlatBatch, hidden: Floats, layer_inputs: Floats | None, logits: int
    ) -> Floats:
        """Returns `logits` values for each row of logits. `hidden` is the residual stream, and is changed in place."""
        batch = self._kernel_batch(flat, hidden.reshape(-1), layer_inputs, logits)
        self.threads.run(self._run_step, self.arrays._replace(operations=operations), batch, self.scratch)
        return batch.logits.reshape(len(flat.logits_indices), logits)

    def embed(self, flat: FlatBatch) -> Floats:
        hidden = self.packed.embeddings.rows(flat.tokens)
        hidden *= self.spec.embedding_scale
        for index, embedding in flat.embeddings.items():
            hidden[index] = embedding
        hidden *= self.spec.input_scale
        return hidden

    def _kernel_batch(self, flat: FlatBatch, hidden: Floats, layer_inputs: Floats | None, logits: int) -> Batch:
        attention, lags = plan_attention(flat), np.zeros(len(flat.tokens), np.int64)
        for index, lag in flat.lags.items():
            lags[index] = lag
        return Batch(
            hidden=hidden,
            layer_inputs=np.zeros((0, 0), np.float32) if layer_inputs is None else layer_inputs,
            rope_positions=np.array(flat.rope_positions, np.int64),
            rope_variants=np.array(flat.rope_variants, np.int64),
            slots=np.array(flat.slots, np.int64),
            lags=lags,
            segment_starts=np.array([*flat.token_starts, len(flat.tokens)], np.int64),
            state_sources=np.array(flat.state_sources, np.int64),
            state_targets=np.array(flat.state_targets, np.int64),
            partial_starts=np.array(attention.partial_starts, np.int64),
            items=np.array(attention.items, np.int64, ndmin=2),
            pages=np.array(flat.page_tables, np.int64) * self.arrays.pool.shape[1],
            logits_indices=np.array(flat.logits_indices, np.int64),
            logits=np.empty(len(flat.logits_indices) * logits, np.float32),
        )
