"""The packed runner, with whichever of its fast parts are switched on."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmchat.cache.interface import Cache
from warmchat.errors import first_line
from warmchat.models.families import model_spec
from warmchat.runners.batch import FlatBatch, flatten
from warmchat.runners.cuda.graphs import Graphs, Work
from warmchat.runners.cuda.layers import FusedLayers
from warmchat.runners.cuda.layout import Bucket, Planner
from warmchat.runners.cuda.ops import KernelAttention
from warmchat.runners.cuda.sampler import DeviceOutput, DeviceSamples
from warmchat.runners.hf.packed import PackedRunner
from warmchat.runners.hf.pool import PAGE
from warmchat.runners.hf.torch_model import TorchOutput, device_errors, model_input, staging
from warmchat.runners.interface import FAST_PARTS, Accelerated, Samples, Segment, StepOutput
from warmchat.runners.probe import check_miniature

log = logging.getLogger(__name__)

TABLE_PAGES = 1 << 20  # in a graph's page tables; a batch with more runs without a graph
SMS_WITHOUT_CUDA = 2  # under Triton's interpreter


class CudaRunner(PackedRunner, Accelerated):
    def __init__(self, model: Any, device: str, precision: str) -> None:
        super().__init__(model, device, precision)
        self.parts = dict.fromkeys(FAST_PARTS, False)
        self._device = place = self._pool.memory.device
        self._fused: FusedLayers | None = None
        keys = [keys for keys, _ in self._pool.layers]
        kv_heads = min(each.shape[1] for each in keys)
        is_cuda = place.type == "cuda"
        sm_count = torch.cuda.get_device_properties(place).multi_processor_count if is_cuda else SMS_WITHOUT_CUDA
        head_bytes = max(each.shape[3] * each.element_size() for each in keys)
        self._planner = Planner(self._kv_layout.widest_group, kv_heads, sm_count, head_bytes)
        # What the graphs read and write.
        length = max(bucket.length(TABLE_PAGES) for bucket in self._planner.buckets)
        self._input = torch.zeros(length, dtype=torch.int32, device=place)
        self._output: Tensor | None = None
        self._forget_graphs()

    def switch(self, part: str, on: bool) -> None:
        if part == "layers" and on and not self._fused:
            self._fused = FusedLayers(self._model, model_spec(self._model.config))
            torch.cuda.empty_cache()  # the weights that it has joined are free now
        self.parts[part] = on
        self._forget_graphs()

    def check_positions(self) -> None:
        def with_our_kernels(miniature: Any) -> CudaRunner:
            runner = CudaRunner(miniature.to(self._device), self.device, "float32")
            for part in ("attention", "layers"):
                runner.switch(part, self.parts[part])
            return runner

        if self._spec:
            check_miniature(self._model.config, with_our_kernels)

    def open_cache(self, memory: int) -> Cache:
        self._forget_graphs()  # they hold the old pool's address
        return super().open_cache(memory)

    def warm_up(self) -> None:
        """Capture every graph and take the memory of the largest step. No page is touched."""
        with self._on_device():
            for bucket in self._planner.buckets if self.parts["graphs"] else ():
                self._replay(bucket, flatten([], PAGE), None)
        for rows in (self.step_tokens // 8 + 1, self.step_tokens):
            # No position may lie beyond a learned table, which on CUDA is fatal.
            length = min(rows, getattr(self._model.config.get_text_config(), "max_position_embeddings", None) or rows)
            segment = Segment([0] * length, 0, [0] * -(-length // PAGE), max(1, length // 8), read_only=True)
            self.submit([segment] * (rows // length)).collect()

    @property
    def can_overlap(self) -> bool:
        return self.parts["attention"] and self.parts["sampling"]

    def submit(self, batch: Sequence[Segment], after: Samples | None = None) -> StepOutput:
        tokens = after.tokens if isinstance(after, DeviceSamples) else None
        flat = flatten(batch, PAGE)
        with self._on_device():
            if self.parts["attention"]:
                return self._output_of(self._run_kernels(flat, tokens))
            return self._output_of(self._run_reference(flat, self._pool))

    def upload_logits(self, rows: NDArray[np.float32]) -> StepOutput:
        return self._output_of(torch.from_numpy(rows).to(self._device, getattr(torch, self.precision)))

    def _output_of(self, logits: Tensor) -> StepOutput:
        return DeviceOutput(logits, self._on_device) if self.parts["sampling"] else TorchOutput(logits)

    def _run_kernels(self, batch: FlatBatch, tokens: Tensor | None) -> Tensor:
        is_plain = not batch.embeddings and len(batch.page_tables) <= TABLE_PAGES
        bucket = self._planner.bucket_for(batch.segments) if self.parts["graphs"] and is_plain else None
        logits = self._replay(bucket, batch, tokens) if bucket else None
        return self._run_once(batch, tokens) if logits is None else logits

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """Triton launches on the calling thread's device, whatever device its tensors are on."""
        current = torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()
        with current, torch.inference_mode(), device_errors(self._device):
            yield

    def _forget_graphs(self) -> None:
        self._graphs = Graphs(self._device)
        self._replays: dict[Bucket, Work] = {}

    def _upload(self, bucket: Bucket, batch: FlatBatch, tokens: Tensor | None, into: Tensor) -> None:
        host = staging((bucket.length(len(batch.page_tables)),), torch.int32, self._device)
        self._planner.fill(bucket, batch, host.numpy())
        into[: len(host)].copy_(host, non_blocking=True)
        if tokens is not None:
            bucket.fields(into).tokens[: len(tokens)].copy_(tokens)

    def _run_once(self, batch: FlatBatch, tokens: Tensor | None) -> Tensor:
        bucket = self._planner.exact(batch.segments)
        inputs = self._input.new_empty(bucket.length(len(batch.page_tables)))
        self._upload(bucket, batch, tokens, inputs)
        return self._forward(bucket, inputs, batch.embeddings)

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
        logits = self._forward(bucket, self._input, {})
        if self._output is None:  # the first run is never a captured one
            self._output = logits.new_empty(
                (max(each.logits_indices for each in self._planner.buckets), logits.shape[1])
            )
        self._output[: len(logits)].copy_(logits)

    def _forward(self, bucket: Bucket, inputs: Tensor, overrides: Mapping[int, NDArray[np.float32]]) -> Tensor:
        step = KernelAttention(self._pool, bucket, fields := bucket.fields(inputs))
        given = model_input(self._model, fields.tokens.long()[None], overrides)
        if self.parts["layers"] and self._fused:
            embeddings = (
                given["inputs_embeds"]
                if "inputs_embeds" in given
                else self._model.get_input_embeddings()(given["input_ids"])
            )
            return self._fused(step, embeddings[0])
        given |= {"position_ids": fields.rope_positions.long()[None], "logits_to_keep": fields.logits_indices.long()}
        return self._run_model(step, given, fields.rope_variants)
