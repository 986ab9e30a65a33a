"""Runs a forward pass on a batch: as a graph if there is a bucket for it, or else launch by launch."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmchat.errors import first_line
from warmchat.runners.batch import FlatBatch, flatten
from warmchat.runners.cuda.graphs import Graphs, Work
from warmchat.runners.cuda.layout import BatchArrays, Bucket, Planner
from warmchat.runners.hf.pool import PAGE
from warmchat.runners.hf.torch_model import staging

log = logging.getLogger(__name__)

TABLE_PAGES = 1 << 20  # in a graph's page tables; a batch with more runs without a graph

Overrides = Mapping[int, NDArray[np.float32]]  # embeddings, by index, in place of those tokens' own


class Rows(NamedTuple):
    """A forward pass's results, with a row for each token whose logits are wanted."""

    logits: Tensor
    hidden: Tensor | None = None  # for a draft head


Forward = Callable[[Bucket, BatchArrays[Tensor], Overrides], Rows]  # without overrides, it must not wait for the device


class Steps:
    def __init__(self, forward: Forward, planner: Planner, device: torch.device, parts: dict[str, bool]) -> None:
        """`parts` are the runner's. If a graph cannot be captured, `graphs` is switched off there."""
        self._forward, self.planner, self._device, self._parts = forward, planner, device, parts
        length = max(bucket.length(TABLE_PAGES) for bucket in planner.buckets)
        self._input = torch.zeros(length, dtype=torch.int32, device=device)  # what the graphs read
        self.forget_graphs()

    def forget_graphs(self) -> None:
        self._graphs = Graphs(self._device)
        self._outputs: list[Tensor] = []  # what they write
        self.replays: dict[Bucket, Work] = {}

    def capture_all(self) -> None:
        for bucket in reversed(self.planner.buckets):  # the largest first, so that they share memory
            self._replay(bucket, flatten([], PAGE), None)

    def run(self, batch: FlatBatch, tokens: Tensor | None = None) -> Rows:
        """`tokens` take the place of the batch's own. The result is good until the next run."""
        is_plain = not batch.embeddings and len(batch.page_tables) <= TABLE_PAGES
        bucket = self.planner.bucket_for(batch.segments) if self._parts["graphs"] and is_plain else None
        return (self._replay(bucket, batch, tokens) if bucket else None) or self._run_once(batch, tokens)

    def _upload(self, bucket: Bucket, batch: FlatBatch, tokens: Tensor | None, into: Tensor) -> None:
        host = staging((bucket.length(len(batch.page_tables)),), torch.int32, self._device)
        self.planner.fill(bucket, batch, host.numpy())
        into[: len(host)].copy_(host, non_blocking=True)
        if tokens is not None:
            into[: len(tokens)].copy_(tokens)  # the first of its fields

    def _run_once(self, batch: FlatBatch, tokens: Tensor | None) -> Rows:
        bucket = self.planner.exact(batch.segments)
        inputs = self._input.new_empty(bucket.length(len(batch.page_tables)))
        self._upload(bucket, batch, tokens, inputs)
        return self._forward(bucket, bucket.fields(inputs), batch.embeddings)

    def _replay(self, bucket: Bucket, batch: FlatBatch, tokens: Tensor | None) -> Rows | None:
        """None if it cannot be captured."""
        if bucket not in self.replays and self._parts["graphs"]:
            self._upload(bucket, flatten([], PAGE), None, self._input)  # capturing runs it, so it must be all padding
            try:
                self.replays[bucket] = self._graphs.capture(partial(self._forward_in_place, bucket))
            except Exception as error:
                log.warning("Running without CUDA graphs, as one could not be captured: %s", first_line(error))
                self._parts["graphs"] = False
                self.forget_graphs()
        if bucket not in self.replays:
            return None
        self._upload(bucket, batch, tokens, self._input)
        self.replays[bucket]()
        return Rows(*(output[: len(batch.logits_indices)] for output in self._outputs))

    def _forward_in_place(self, bucket: Bucket) -> None:
        results = [each for each in self._forward(bucket, bucket.fields(self._input), {}) if each is not None]
        if not self._outputs:  # the first run is never a captured one
            rows = max(each.logits_indices for each in self.planner.buckets)
            self._outputs = [each.new_empty((rows, each.shape[1])) for each in results]
        for output, result in zip(self._outputs, results, strict=True):
            output[: len(result)].copy_(result)
