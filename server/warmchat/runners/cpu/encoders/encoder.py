"""Runs an encoder's layers on the fused step. Each sequence is one span, so its tokens all see one another."""

import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from warmchat.models.quantise.weight_format import INT8
from warmchat.runners.batch import flatten
from warmchat.runners.cpu.attention_plan import SPARE_PARTIALS
from warmchat.runners.cpu.compiled_model import compile_step, kernel_batch
from warmchat.runners.cpu.encoders.layers import EncoderLayer, Norm
from warmchat.runners.cpu.encoders.program import EncoderProgram, layer_kv
from warmchat.runners.cpu.kernels.layout import Batch, Floats, Halves, Model, Scratch, aligned_zeros, new_scratch
from warmchat.runners.cpu.kernels.target import HOST, LANES, MATMUL_ROWS, PAGE
from warmchat.runners.cpu.kernels.thread_pool import ThreadPool
from warmchat.runners.cpu.kernels.tiles.compiler import compile_formats
from warmchat.runners.interface import Segment

KEPT_TOKENS, KEPT_PAGES = 1024, 64  # a pass within these reuses its memory; a larger one's is freed when it ends


class Pass(NamedTuple):
    """Some sequences on their way through the layers."""

    batch: Batch
    scratch: Scratch
    pool: Halves


def fused_bytes(layer: EncoderLayer, depth: int, tokens: int) -> int:
    """The memory of so many such layers, while they run on so many tokens."""
    kv, queries = layer_kv(layer), layer.heads * layer.padded_head_size
    widest = max(3 * queries, (2 if layer.gate else 1) * layer.padded_mlp_width)
    floats = layer.width + widest + queries + layer.heads * (kv.size + 2 * LANES)  # see `Scratch`
    each_token = 4 * floats + 2 * widest + 2 * kv.length // PAGE  # with its input to a matmul, and its KV
    return depth * layer.packed_bytes + (max(tokens, KEPT_TOKENS) + KEPT_TOKENS * (tokens > KEPT_TOKENS)) * each_token


class FusedEncoder:
    """One pass at a time. A sequence's result is bit-identical whatever shares its pass, on any number of threads."""

    def __init__(self, layers: Iterable[EncoderLayer], threads: int, last_norm: Norm | None = None) -> None:
        """The layers must all be `is_supported`. `last_norm` must replace the residual stream."""
        program = EncoderProgram()
        for layer in layers:
            program.add_layer(layer)
            self._page_length, self._rope_order = layer_kv(layer).length, layer.rope_order
        if last_norm:
            program.add_norm(last_norm)
        operations, weights, vectors = program.finish()
        self._starts, self.depth = [*program.layer_starts, len(operations)], len(program.layer_starts)
        self._threads = ThreadPool(threads)
        weakref.finalize(self, self._threads.close)
        self._model = Model(
            operations=operations,
            formats=compile_formats([INT8], HOST),
            weights=weights,
            input_orders=np.zeros(0, np.int64),
            vectors=vectors,
            frequencies=np.zeros((0, 2, 0), np.float32),  # the caller gives the rotations themselves
            rope_axes=np.zeros((0, 0), np.int64),
            growth_rate=0.0,
            growth_period=1,
            pool=np.zeros((0, 0), np.uint16),
            states=np.zeros((0, 0), np.float32),
        )
        self._kept = self._memory(KEPT_TOKENS, KEPT_PAGES)
        self._run_step = compile_step(self._model, self._kept[0])

    def begin(self, hidden: Floats, lengths: Sequence[int], rotations: Sequence[Floats] = ()) -> Pass:
        """`hidden` is a contiguous [token, width] with the sequences end to end, which `run` changes in place.

        With RoPE, `rotations` has the cosines and the sines, as [token, element of a head].
        """
        segments, pages = [], 0
        for length in lengths:
            own = range(pages, pages := pages + -(-length // PAGE))
            segments.append(Segment([0] * length, 0, own, logits=0, spans=[range(length)]))
        fits = len(hidden) <= KEPT_TOKENS and pages <= KEPT_PAGES
        scratch, pool = self._kept if fits else self._memory(len(hidden), pages)
        if order := self._rope_order:
            halves = [each[:, order[: len(order) // 2]] for each in rotations]
            scratch.rotations[0, : len(hidden), : len(order)] = np.hstack(halves)
        return Pass(kernel_batch(flatten(segments, PAGE), hidden.reshape(-1), self._page_length), scratch, pool)

    def run(self, work: Pass, layers: range) -> None:
        operations = self._model.operations[self._starts[layers.start] : self._starts[layers.stop]]
        model = self._model._replace(operations=operations, pool=work.pool)
        self._threads.run(self._run_step, model, work.batch, work.scratch)

    def _memory(self, tokens: int, pages: int) -> tuple[Scratch, Halves]:
        tokens += -tokens % MATMUL_ROWS
        ropes, threads = int(bool(self._rope_order)), self._threads.size
        scratch = new_scratch(self._model.operations, ropes, tokens, tokens + SPARE_PARTIALS, threads)
        return scratch, aligned_zeros((pages, self._page_length), np.uint16)
