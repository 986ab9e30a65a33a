"""What the two CUDA runners share: steps padded to a bucket and replayed as graphs, and sampling on the device."""

import logging
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmchat.errors import first_line
from warmchat.runners.batch import FlatBatch, flatten
from warmchat.runners.cuda import gpu
from warmchat.runners.cuda.graphs import Graphs, Work
from warmchat.runners.cuda.layout import BatchArrays, Bucket, Planner, Sparsity
from warmchat.runners.cuda.sampler import DeviceNoiseKeys, DeviceOutput, DeviceSamples, rehearsal_draws
from warmchat.runners.hf.pool import PAGE, KVLayout
from warmchat.runners.hf.torch_model import TorchOutput, device_errors, staging, step_sizes
from warmchat.runners.interface import FAST_PARTS, Accelerated, Samples, Segment, StepOutput

log = logging.getLogger(__name__)

TABLE_PAGES = 1 << 20  # in a graph's page tables; a batch with more runs without a graph

Overrides = Mapping[int, NDArray[np.float32]]  # embeddings, by index, in place of those tokens' own


class CudaRunner(Accelerated):
    name = "packed"

    def __init__(
        self,
        device: str,
        precision: str,
        kv_layout: KVLayout,
        max_positions: int | None,
        sparsity: Sparsity | None = None,
    ) -> None:
        self.device, self.precision, self._max_positions = device, precision, max_positions
        self.step_tokens, self.shared_step_tokens = step_sizes(device)
        self.parts = dict.fromkeys(FAST_PARTS, False)
        self._device = kv_layout.layers[0][0].device
        self._planner = Planner.for_layers(gpu.describe(self._device), kv_layout, sparsity)
        # What the graphs read and write.
        length = max(bucket.length(TABLE_PAGES) for bucket in self._planner.buckets)
        self._input = torch.zeros(length, dtype=torch.int32, device=self._device)
        self._output: Tensor | None = None
        self._noise_keys = DeviceNoiseKeys()
        self._forget_graphs()

    @abstractmethod
    def _forward(self, bucket: Bucket, fields: BatchArrays[Tensor], overrides: Overrides) -> Tensor:
        """The wanted tokens' logits. Without `overrides`, it must not wait for the device."""

    def switch(self, part: str, on: bool) -> None:
        self.parts[part] = on
        if part != "sampling":
            self._forget_graphs()

    def warm_up(self) -> None:
        """Capture every graph and take the memory of the largest step. No page is touched."""
        with self._on_device():
            for bucket in reversed(self._planner.buckets) if self.parts["graphs"] else ():  # so that they share memory
                self._replay(bucket, flatten([], PAGE), None)
        for tokens in (self.step_tokens // 8 + 1, self.step_tokens):
            # No position may lie beyond a learned table, which on CUDA is fatal.
            length = min(tokens, self._max_positions or tokens)
            segment = Segment([0] * length, 0, [0] * -(-length // PAGE), max(1, length // 8), read_only=True)
            batch = [segment] * (tokens // length)
            output = self.submit(batch)
            for with_edits in (False, True) if self.parts["sampling"] else ():
                output.sample(rehearsal_draws(len(batch) * segment.logits, self.vocabulary, with_edits=with_edits))
            output.collect(len(batch) * segment.logits - 1)

    @property
    def can_overlap(self) -> bool:
        return self.parts["attention"] and self.parts["sampling"]

    def submit(self, batch: Sequence[Segment], after: Samples | None = None) -> StepOutput:
        tokens = after.tokens if isinstance(after, DeviceSamples) else None
        with self._on_device():
            return self._output_of(self._run(flatten(batch, PAGE), tokens))

    def upload_logits(self, rows: NDArray[np.float32]) -> StepOutput:
        return self._output_of(torch.from_numpy(rows).to(self._device, getattr(torch, self.precision)))

    def _output_of(self, logits: Tensor) -> StepOutput:
        return (
            DeviceOutput(logits, self._on_device, self._noise_keys) if self.parts["sampling"] else TorchOutput(logits)
        )

    def _run(self, batch: FlatBatch, tokens: Tensor | None) -> Tensor:
        is_plain = not batch.embeddings and len(batch.page_tables) <= TABLE_PAGES
        bucket = self._planner.bucket_for(batch.segments) if self.parts["graphs"] and is_plain else None
        logits = self._replay(bucket, batch, tokens) if bucket else None
        return self._run_once(batch, tokens) if logits is None else logits

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with gpu.selected(self._device), torch.inference_mode(), device_errors(self._device):
            yield

    def _forget_graphs(self) -> None:
        self._graphs = Graphs(self._device)
        self._replays: dict[Bucket, Work] = {}

    def _make_way_for_cache(self) -> None:
        """Drop the graphs, which hold the old pool's address, and return their memory to the device for new ones."""
        self._forget_graphs()
        torch.cuda.empty_cache()

    def _upload(self, bucket: Bucket, batch: FlatBatch, tokens: Tensor | None, into: Tensor) -> None:
        host = staging((bucket.length(len(batch.page_tables)),), torch.int32, self._device)
        self._planner.fill(bucket, batch, host.numpy())
        into[: len(host)].copy_(host, non_blocking=True)
        if tokens is not None:
            into[: len(tokens)].copy_(tokens)  # the first of its fields

    def _run_once(self, batch: FlatBatch, tokens: Tensor | None) -> Tensor:
        bucket = self._planner.exact(batch.segments)
        inputs = self._input.new_empty(bucket.length(len(batch.page_tables)))
        self._upload(bucket, batch, tokens, inputs)
        return self._forward(bucket, bucket.fields(inputs), batch.embeddings)

    def _replay(self, bucket: Bucket, batch: FlatBatch, tokens: Tensor | None) -> Tensor | None:
        """None if it cannot be captured. The result is good until the next replay."""
        if bucket not in self._replays and self.parts["graphs"]:
            self._upload(bucket, flatten([], PAGE), None, self._input)  # capturing runs it, so it must be all padding
            try:
                self._replays[bucket] = self._graphs.capture(partial(self._forward_in_place, bucket))
            except Exception as error:
                log.warning("Running without CUDA graphs, as one could not be captured: %s", first_line(error))
                self.switch("graphs", False)
        if bucket not in self._replays:
            return None
        self._upload(bucket, batch, tokens, self._input)
        self._replays[bucket]()
        assert self._output is not None
        return self._output[: len(batch.logits_indices)]

    def _forward_in_place(self, bucket: Bucket) -> None:
        logits = self._forward(bucket, bucket.fields(self._input), {})
        if self._output is None:  # the first run is never a captured one
            rows = max(each.logits_indices for each in self._planner.buckets)
            self._output = logits.new_empty((rows, logits.shape[1]))
        self._output[: len(logits)].copy_(logits)
