"""A packed model with its compiled step, which runs a batch through a table of operations."""

from collections.abc import Callable

import numba
import numpy as np
from numpy.typing import NDArray

from warmchat.runners.batch import FlatBatch, flatten
from warmchat.runners.cpu.attention_plan import SPARE_PARTIALS, plan_attention
from warmchat.runners.cpu.kernels.layout import Batch, Floats, Halves, Ints, Model, Scratch, new_scratch
from warmchat.runners.cpu.kernels.operations import NO_WINDOW
from warmchat.runners.cpu.kernels.step import run_step
from warmchat.runners.cpu.kernels.target import HOST
from warmchat.runners.cpu.kernels.thread_pool import ThreadPool
from warmchat.runners.cpu.kernels.tiles.compiler import compile_formats
from warmchat.runners.cpu.kernels.work_queue import new_work_queue
from warmchat.runners.cpu.packed_model import PackedModel
from warmchat.runners.cpu.pages import for_int8_pages, kv_starts
from warmchat.runners.cpu.rope_tables import rope_axes, rope_frequencies
from warmchat.runners.interface import MOST_SPAN_TOKENS

STEP_TOKENS = 256


class CompiledModel:
    def __init__(self, packed: PackedModel, threads: ThreadPool, has_int8_kv: bool = False) -> None:
        self.packed, self.spec, self.threads = packed, (spec := packed.spec), threads
        self.has_int8_kv, self.kv_starts = has_int8_kv, kv_starts(spec, is_int8=has_int8_kv)
        self.arrays = Model(
            operations=for_int8_pages(packed.operations, spec) if has_int8_kv else packed.operations,
            formats=compile_formats(packed.formats, HOST),
            weights=packed.weights,
            input_orders=packed.input_orders,
            vectors=packed.vectors,
            frequencies=rope_frequencies(spec),
            rope_axes=rope_axes(spec),
            growth_rate=float(spec.query_growth.rate),
            growth_period=spec.query_growth.period,
            pool=np.zeros((0, 0), np.uint16),
            states=np.zeros((0, 0), np.float32),
        )
        self._indexers = [each.indexer for each in spec.attentions if each.indexer]
        self._most_keys = max(each.indexer.most_keys if each.indexer else NO_WINDOW for each in spec.attentions)
        self._group = max(spec.heads // spec.kv_shape(each)[0] for each in spec.attentions)
        self.most_tokens = tokens = (
            MOST_SPAN_TOKENS if any(each.sees_spans for each in spec.attentions) else STEP_TOKENS
        )
        self.scratch = new_scratch(packed.operations, len(spec.ropes), tokens, tokens + SPARE_PARTIALS, threads.size)
        self._run_step = compile_step(self.arrays, self.scratch)

    def use_memory(self, pool: Halves, states: Floats) -> None:
        self.arrays = self.arrays._replace(pool=pool, states=states)

    def run(
        self, operations: NDArray[np.void], flat: FlatBatch, hidden: Floats, layer_inputs: Floats | None, logits: int
    ) -> Floats:
        """Returns `logits` values for each row of logits. `hidden` is the residual stream, and is changed in place."""
        batch = kernel_batch(flat, hidden.reshape(-1), self.arrays.pool.shape[1], logits, self._most_keys, self._group)
        if layer_inputs is not None:
            batch = batch._replace(layer_inputs=layer_inputs)
        if self._indexers:
            index_places, index_scores = self._indexer_arrays(flat)
            batch = batch._replace(index_places=index_places, index_scores=index_scores)
        self.threads.run(self._run_step, self.arrays._replace(operations=operations), batch, self.scratch)
        return batch.logits.reshape(len(flat.logits_indices), logits)

    def embed(self, flat: FlatBatch) -> Floats:
        hidden = self.packed.embeddings.rows(flat.tokens)
        if self.spec.norms_embeddings:
            hidden = self.norm(hidden)
        hidden *= self.spec.embedding_scale
        for index, embedding in flat.embeddings.items():
            hidden[index] = embedding if embedding.ndim == 1 else embedding[0]
        hidden *= self.spec.input_scale
        return hidden

    def norm(self, rows: Floats) -> Floats:
        """An RMS norm without gains, on the host."""
        normed: Floats = rows / np.sqrt(
            np.mean(rows * rows, axis=1, keepdims=True) + np.float32(self.spec.norm_epsilon)
        )
        return normed

    def _indexer_arrays(self, flat: FlatBatch) -> tuple[Ints, Floats]:
        tables = zip(flat.segments, flat.table_starts, strict=True)
        places = [(position, table) for segment, table in tables for position in range(segment.start, segment.end)]
        groups = (max(places)[0] + 1) // min(each.group for each in self._indexers) if places else 0
        return np.array(places, np.int64, ndmin=2), np.empty((len(places), groups), np.float32)


def compile_step(model: Model, scratch: Scratch) -> Callable[..., None]:
    """Calling the compiled function itself saves Numba from working out the types of these tuples at every step."""
    example = (model, kernel_batch(flatten([]), np.zeros(0, np.float32), 0), scratch, new_work_queue(1), 0)
    compiled: Callable[..., None] = run_step.compile(tuple(map(numba.typeof, example)))  # type: ignore[attr-defined]
    return compiled


def kernel_batch(
    flat: FlatBatch, hidden: Floats, page_length: int, logits: int = 0, most_keys: int = NO_WINDOW, group: int = 1
) -> Batch:
    """It has no layer inputs, and nothing for an indexer. `plan_attention` explains the last two arguments."""
    attention, tokens = plan_attention(flat, most_keys, group), len(flat.tokens)
    rope_positions = np.array(flat.rope_positions, np.int64).repeat(3).reshape(tokens, 3)
    for index, place in flat.axis_positions.items():
        rope_positions[index] = place
    return Batch(
        hidden=hidden,
        layer_inputs=np.zeros((0, 0), np.float32),
        rope_positions=rope_positions,
        rope_variants=np.array(flat.rope_variants, np.int64),
        slots=np.array(flat.slots, np.int64),
        lags=_for_each_token(flat.lags, tokens),
        leads=_for_each_token(flat.leads, tokens),
        segment_starts=np.array([*flat.token_starts, len(flat.tokens)], np.int64),
        state_sources=np.array(flat.state_sources, np.int64),
        state_targets=np.array(flat.state_targets, np.int64),
        partial_starts=np.array(attention.partial_starts, np.int64),
        items=np.array(attention.items, np.int64, ndmin=2),
        pages=np.array(flat.page_tables, np.int64) * page_length,
        index_places=np.zeros((0, 0), np.int64),
        index_scores=np.zeros((0, 0), np.float32),
        logits_indices=np.array(flat.logits_indices, np.int64),
        logits=np.empty(len(flat.logits_indices) * logits, np.float32),
    )


def _for_each_token(values: dict[int, int], tokens: int) -> Ints:
    spread = np.zeros(tokens, np.int64)
    for index, value in values.items():
        spread[index] = value
    return spread
