"""What the two CUDA runners share: steps padded to a bucket and replayed as graphs, and sampling on the device."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmchat.runners.batch import FlatBatch, flatten
from warmchat.runners.cuda import gpu
from warmchat.runners.cuda.layout import BatchArrays, Bucket, Planner, Sparsity
from warmchat.runners.cuda.sampler import DeviceNoiseKeys, DeviceOutput, DeviceSamples, rehearsal_draws
from warmchat.runners.cuda.steps import Overrides, Rows, Steps
from warmchat.runners.hf.pool import PAGE, KVLayout
from warmchat.runners.hf.torch_model import TorchOutput, device_errors, staging, step_sizes
from warmchat.runners.interface import FAST_PARTS, Accelerated, HiddenState, Samples, Segment, StepOutput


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
        planner = Planner.for_layers(gpu.describe(self._device), kv_layout, sparsity)
        self._steps = Steps(self._forward, planner, self._device, self.parts)
        self._noise_keys = DeviceNoiseKeys()

    @abstractmethod
    def _forward(self, bucket: Bucket, fields: BatchArrays[Tensor], overrides: Overrides) -> Rows:
        """Without `overrides`, it must not wait for the device."""

    def switch(self, part: str, on: bool) -> None:
        self.parts[part] = on
        if part != "sampling":
            self._forget_graphs()

    def warm_up(self) -> None:
        """Capture every graph and take the memory of the largest step. No page is touched."""
        with self._on_device():
            self._steps.capture_all()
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
        return self._output_of(Rows(torch.from_numpy(rows).to(self._device, getattr(torch, self.precision))))

    def _output_of(self, rows: Rows) -> StepOutput:
        hidden: Iterable[HiddenState] = ()
        if rows.hidden is not None:  # collecting the logits or their samples also waits for this copy
            host = staging(rows.hidden.shape, torch.float32, self._device)
            hidden = host.copy_(rows.hidden.float(), non_blocking=True).numpy()
        if self.parts["sampling"]:
            return DeviceOutput(rows.logits, self._on_device, self._noise_keys, hidden)
        return TorchOutput(rows.logits, hidden)

    def _run(self, batch: FlatBatch, tokens: Tensor | None) -> Rows:
        return self._steps.run(batch, tokens)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with gpu.selected(self._device), torch.inference_mode(), device_errors(self._device):
            yield

    def _forget_graphs(self) -> None:
        self._steps.forget_graphs()

    def _make_way_for_cache(self) -> None:
        """Drop the graphs, which hold the old pool's address, and return their memory to the device for new ones."""
        self._forget_graphs()
        torch.cuda.empty_cache()
