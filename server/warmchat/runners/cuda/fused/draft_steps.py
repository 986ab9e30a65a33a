"""Runs a draft head's steps, as graphs of their own."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmchat.runners.batch import flatten
from warmchat.runners.cuda import gpu
from warmchat.runners.cuda.fused.draft_heads import FusedHead
from warmchat.runners.cuda.fused.model import FusedModel
from warmchat.runners.cuda.fused.pages import attention_layout
from warmchat.runners.cuda.layout import NARROW_TOKENS, BatchArrays, Bucket, Planner
from warmchat.runners.cuda.ops.attention import KernelAttention
from warmchat.runners.cuda.ops.recurrent import KernelRecurrence
from warmchat.runners.cuda.steps import Overrides, Rows, Steps
from warmchat.runners.hf.pool import PAGE
from warmchat.runners.hf.torch_model import rows_to_host
from warmchat.runners.interface import HeadInput

MOST_SEQUENCES = 64  # in one graph, whose logits are set aside for good; more take several replays

Kernels = Callable[[Bucket, BatchArrays[Tensor]], tuple[KernelAttention, KernelRecurrence]]  # on the target's cache


class DraftSteps:
    """A `DraftHead`."""

    def __init__(
        self,
        head: FusedHead,
        target: FusedModel,
        kernels: Kernels,
        parts: dict[str, bool],
        on_device: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.head, self._kernels, self._on_device, device = head, kernels, on_device, target.device
        layout = attention_layout([(head.spec, each) for each in head.spec.attentions], device, target.dtype)
        planner = Planner.for_layers(gpu.describe(device), layout)
        planner.buckets = planner.buckets[: NARROW_TOKENS.index(MOST_SEQUENCES) + 1]
        self.steps = Steps(self._forward, planner, device, parts)
        self._hidden = torch.zeros((MOST_SEQUENCES, target.spec.hidden), dtype=target.dtype, device=device)

    def step(self, batch: Sequence[HeadInput], wanted: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Every token gets a logit, as a graph's shapes are fixed."""
        logits, hidden = [], []
        with self._on_device():
            for first in range(0, len(batch), MOST_SEQUENCES):
                part = batch[first : first + MOST_SEQUENCES]
                self._hidden[: len(part)].copy_(torch.from_numpy(np.stack([each.hidden for each in part])))
                rows = self.steps.run(flatten([self.head.segment(each) for each in part], PAGE))
                assert rows.hidden is not None
                logits.append(rows_to_host(rows.logits.clone()))  # the next replay overwrites them
                hidden.append(rows_to_host(rows.hidden.clone()))
        return np.concatenate(logits), np.concatenate(hidden)

    def _forward(self, bucket: Bucket, fields: BatchArrays[Tensor], _: Overrides) -> Rows:
        return self.head.draft(*self._kernels(bucket, fields), self._hidden[: bucket.tokens])
