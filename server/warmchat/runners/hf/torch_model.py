"""What the packed and stock runners share: a transformers model, and the way tokens go in and logits come out."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from warmchat.errors import first_line
from warmchat.runners.batch import FlatBatch
from warmchat.runners.hf.given_inputs import model_input, position_ids
from warmchat.runners.interface import DeviceLost, HiddenState, HostSamples, OutOfMemory, Samples
from warmchat.sampling.sampler import SampleRequest

LARGE_GPU_BYTES = 30 << 30


@dataclass(frozen=True)
class TorchOutput:
    rows: torch.Tensor
    hidden: Iterable[HiddenState] = ()

    def collect(self, first: int = 0) -> NDArray[np.float32]:
        return self._on_host[first:]

    def sample(self, draws: Sequence[SampleRequest]) -> Samples:
        return HostSamples(self, draws)

    @cached_property
    def _on_host(self) -> NDArray[np.float32]:
        return rows_to_host(self.rows)


def rows_to_host(rows: torch.Tensor) -> NDArray[np.float32]:
    with device_errors(rows.device):
        _wait_for(rows.device)  # copying zero rows would not wait, and the step must have finished writing its pages
        return rows.float().cpu().numpy()


def _wait_for(device: str | torch.device) -> None:
    if torch.device(device).type == "cuda":
        torch.cuda.current_stream(device).synchronize()


@contextmanager
def device_errors(device: str | torch.device) -> Iterator[None]:
    """Tell a lack of memory and a lost device from other errors. After any of them, nothing is still running."""
    try:
        yield
    except RuntimeError as error:
        try:
            _wait_for(device)
        except RuntimeError:
            raise DeviceLost(first_line(error)) from error
        # Only torch's own CUDA allocator raises a class of its own.
        if not re.search("out of memory|can't allocate memory|ALLOC_FAILED", str(error)):
            raise
        raise OutOfMemory(first_line(error)) from None


def staging(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A pinned buffer for one asynchronous copy. torch reuses its memory only once the copy is done."""
    return torch.empty(tuple(shape), dtype=dtype, pin_memory=device.type == "cuda")


def step_sizes(device: str) -> tuple[int, int]:
    """A runner's `step_tokens` and `shared_step_tokens`."""
    if not device.startswith("cuda"):
        return 256, 32
    return 4096 if torch.cuda.get_device_properties(device).total_memory > LARGE_GPU_BYTES else 2048, 192


def model_inputs(model: Any, batch: FlatBatch) -> dict[str, torch.Tensor]:
    """The batch as one sequence of the model's."""
    return model_input(model, torch.tensor([batch.tokens], device=model.device), batch.embeddings) | {
        "position_ids": position_ids(batch).to(model.device),
        "logits_to_keep": torch.tensor(batch.logits_indices, dtype=torch.long, device=model.device),
    }


@torch.inference_mode()
def uncached_logits(model: Any, tokens: Sequence[int]) -> NDArray[np.float32]:
    return TorchOutput(model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0]).collect()
