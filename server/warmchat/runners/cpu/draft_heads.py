"""Runs a model's draft head with the fused step. `models/spec/draft_head.py` says what a head computes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from warmchat.errors import Unsuitable
from warmchat.models.spec.draft_head import EMBEDDING_NORM, HIDDEN_NORM, TOKEN_ORDER, AssistantSpec
from warmchat.models.spec.model import ModelSpec
from warmchat.runners.batch import NO_STATE, FlatBatch, flatten
from warmchat.runners.cpu.compiled_model import CompiledModel
from warmchat.runners.cpu.kernels import operations as ops
from warmchat.runners.cpu.kernels.layout import Floats
from warmchat.runners.cpu.kernels.target import PAGE, PANEL, padded
from warmchat.runners.interface import HeadInput, Segment

Vectors = Mapping[str, Floats]  # the tensors that `vector_names` lists

OUTPUT_OPERATIONS = 2  # a table ends with the final norm and the output head's matmul


def vector_names(spec: ModelSpec) -> list[str]:
    """A head's tensors that are used on the host, and so are not packed."""
    if isinstance(spec.draft_head, AssistantSpec):
        return [TOKEN_ORDER] if spec.draft_head.clusters else []
    return [f"{name}.weight" for name in (EMBEDDING_NORM, HIDDEN_NORM, spec.final_norm)]


class FusedHead(ABC):
    """A `DraftHead`."""

    def __init__(self, own: CompiledModel, target: CompiledModel, vectors: Vectors, kv_places: Sequence[int]) -> None:
        """`kv_places` says where the KV of each of its layers begins in the target's pages."""
        self.own, self._target, self._operations = own, target, own.arrays.operations.copy()
        self.vectors = vectors
        for kind in (ops.ROPE_AND_WRITE_KV, ops.ATTEND):
            self._operations["kv_start"][self._operations["kind"] == kind] = kv_places
        start = target.packed.operations[-OUTPUT_OPERATIONS]["vector"]
        self._target_gains = target.packed.vectors[start : start + target.spec.hidden]

    @abstractmethod
    def follow(self, flat: FlatBatch, residual: Floats) -> Floats:
        """Take in a step of the target's, and return the hidden state behind each of its rows of logits."""

    @abstractmethod
    def step(self, batch: Sequence[HeadInput], wanted: int) -> tuple[Floats, Floats]: ...

    def _norm(self, rows: Floats, gains: Floats) -> Floats:
        return self._target.norm(rows) * gains

    def _run(
        self, operations: NDArray[np.void], flat: FlatBatch, embeddings: Floats, hidden: Floats, logits: int = 0
    ) -> tuple[Floats, Floats]:
        """The logits and the residual stream. The first operation reads its input where a matmul would have left it."""
        joined = self.own.scratch.product[: 2 * hidden.size].reshape(len(hidden), 2, -1)
        joined[:, 0], joined[:, 1] = embeddings, hidden
        residual = np.zeros((len(hidden), self.own.spec.hidden), np.float32)
        return self.own.run(operations, flat, residual, None, logits), residual


class MtpHead(FusedHead):
    """Its KV lies in the target's pages, so it is cached, restored and erased with them.

    A token's KV comes from the target's hidden state at the position before, so that ends each recurrent state.
    """

    def __init__(self, own: CompiledModel, target: CompiledModel, vectors: Vectors) -> None:
        super().__init__(own, target, vectors, target.kv_starts[-1:])
        self._embedding_gains, self._hidden_gains, self._final_gains = (
            vectors[name] + np.float32(own.spec.norm_offset) for name in vector_names(own.spec)
        )
        self._output = target.packed.operations[-OUTPUT_OPERATIONS:].copy()
        self._output["vector"][0] = ops.ABSENT  # its input is normed already

    def follow(self, flat: FlatBatch, residual: Floats) -> Floats:
        hidden = self._norm(residual, self._target_gains)
        saved, earlier = self._target.arrays.states[:, -hidden.shape[1] :], np.roll(hidden, 1, axis=0)
        for first, source in zip(flat.token_starts, flat.state_sources, strict=True):
            earlier[first] = 0 if source == NO_STATE else saved[source]
        for row, slot in zip(hidden, flat.state_targets, strict=True):
            if slot != NO_STATE:
                saved[slot] = row
        self._run_layer(replace(flat, logits_indices=[]), earlier)  # without logits, it stops once the KV is written
        return hidden[flat.logits_indices]

    def step(self, batch: Sequence[HeadInput], wanted: int) -> tuple[Floats, Floats]:
        segments = [
            Segment([x.token], x.computed + x.drafted, x.pages, 1, x.rope_variant, rope_offset=x.rope_offset)
            for x in batch
        ]
        flat = flatten(segments, PAGE)
        hidden = self._norm(self._run_layer(flat, np.stack([each.hidden for each in batch])), self._final_gains)
        count = min(wanted, self._target.spec.vocabulary)
        self._output["outputs"][-1] = self._output["result_width"][-1] = padded(count)
        return self._target.run(self._output, flat, hidden, None, padded(count))[:, :count], hidden

    def _run_layer(self, flat: FlatBatch, hidden: Floats) -> Floats:
        embeddings = self._norm(self._target.embed(flat), self._embedding_gains)
        return self._run(self._operations, flat, embeddings, self._norm(hidden, self._hidden_gains))[1]


class AssistantHead(FusedHead):
    """It writes no KV. Every draft token has the position of the newest token, and sees all those before that."""

    def __init__(self, own: CompiledModel, target: CompiledModel, vectors: Vectors) -> None:
        assert isinstance(own.spec.draft_head, AssistantSpec)
        self._head, starts = own.spec.draft_head, target.kv_starts
        super().__init__(own, target, vectors, [starts[layer] for layer in self._head.target_layers])
        if self._head.clusters:
            if own.spec.vocabulary % (self._head.clusters * PANEL):
                raise Unsuitable(f"the fused kernels need its clusters to have a multiple of {PANEL} tokens")
            self._cluster_tokens = vectors[TOKEN_ORDER].astype(np.int64).reshape(self._head.clusters, -1)

    def follow(self, flat: FlatBatch, residual: Floats) -> Floats:
        return self._norm(residual[flat.logits_indices], self._target_gains)

    def step(self, batch: Sequence[HeadInput], wanted: int) -> tuple[Floats, Floats]:
        segments = [
            Segment(
                [x.token], x.computed - 1, x.pages, 1, x.rope_variant, read_only=True, rope_offset=x.rope_offset + 1
            )
            for x in batch
        ]
        flat, clusters, hidden = flatten(segments, PAGE), self._head.clusters, np.stack([x.hidden for x in batch])
        operations = self._operations[:-OUTPUT_OPERATIONS] if clusters else self._operations
        count = clusters or self.own.spec.vocabulary
        scores, residual = self._run(operations, flat, self._target.embed(flat), hidden, padded(count))
        hidden = self.own.scratch.product[: hidden.size].reshape(hidden.shape).copy()
        return self._cluster_logits(flat, residual, scores[:, :count]) if clusters else scores[:, :count], hidden

    def _cluster_logits(self, flat: FlatBatch, residual: Floats, scores: Floats) -> Floats:
        """Multiply by the best clusters' parts of the output head alone, with one operation for each."""
        chosen = np.argpartition(-scores, self._head.chosen_clusters - 1)[:, : self._head.chosen_clusters]
        needed, size = np.unique(chosen), self._cluster_tokens.shape[1]
        operations = np.repeat(self._operations[-OUTPUT_OPERATIONS:], [1, len(needed)])
        matmuls, format = operations[1:], self.own.arrays.formats[operations["format"][-1]]
        matmuls["matrix"] += needed * (size // PANEL) * (residual.shape[1] // format["block"]) * format["block_bytes"]
        matmuls["outputs"], matmuls["result_width"] = size, len(needed) * size
        matmuls["first_output"] = np.arange(len(needed)) * size
        parts = self.own.run(operations, flat, residual, None, len(needed) * size).reshape(len(scores), -1, size)
        logits = np.full((len(scores), self.own.spec.vocabulary), -np.inf, np.float32)
        for row, own_parts, clusters in zip(logits, parts, chosen, strict=True):
            row[self._cluster_tokens[clusters]] = own_parts[np.searchsorted(needed, clusters)]
        return logits
