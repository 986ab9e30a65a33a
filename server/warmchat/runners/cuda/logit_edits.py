"""`LogitEdits.apply` for many rows at once, on the device."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmchat.runners.hf.torch_model import staging
from warmchat.sampling.edits import LogitEdits


def apply_edits(logits: Tensor, edits: Mapping[int, LogitEdits]) -> Tensor:
    """A float32 copy of the logits, with the edits of each row that has some. It does not wait for the device."""
    edited, device = logits.to(torch.float32, copy=True), logits.device
    flat, all_edits = edited.view(-1), list(edits.values())
    row_starts = _upload([np.array(list(edits), np.int64) * logits.shape[1]], device)

    def places(tokens: Sequence[NDArray[np.int32]]) -> tuple[Tensor, Tensor]:
        """Where these tokens lie in `flat`, and for each the index of its row among `edits`."""
        lengths = _upload([np.array([len(each) for each in tokens])], device)
        owners = torch.repeat_interleave(lengths, output_size=sum(map(len, tokens)))
        return row_starts[owners] + _upload(tokens, device), owners

    if any(len(each.biased) for each in all_edits):
        at, _ = places([each.biased for each in all_edits])
        flat[at] += _upload([each.biases for each in all_edits], device)
    if any(len(each.repeated) for each in all_edits):
        at, owners = places([each.repeated for each in all_edits])
        penalties = _upload([np.array([each.repetition_penalty for each in all_edits], np.float32)], device)[owners]
        seen = flat[at]
        flat[at] = torch.where(seen < 0, seen * penalties, seen / penalties)
    if any(len(each.counted) for each in all_edits):
        at, _ = places([each.counted for each in all_edits])
        flat[at] -= _upload([each.deductions for each in all_edits], device)
    if masks := {row: each.allowed for row, each in edits.items() if each.allowed is not None}:
        _mask(edited, masks)
    return edited


def _mask(logits: Tensor, masks: Mapping[int, NDArray[np.uint8]]) -> None:
    device, vocabulary = logits.device, logits.shape[1]
    rows = _upload([np.array(list(masks), np.int64)], device)
    packed = _upload([mask[: -(-vocabulary // 8)] for mask in masks.values()], device).view(len(masks), -1, 1)
    bits = (packed >> torch.arange(8, dtype=torch.uint8, device=device)) & 1
    logits[rows] = logits[rows].masked_fill_(bits.flatten(1)[:, :vocabulary] == 0, -torch.inf)


def _upload(arrays: Sequence[NDArray[Any]], device: torch.device) -> Tensor:
    """Their values end to end."""
    host = staging((sum(map(len, arrays)),), getattr(torch, arrays[0].dtype.name), device)
    np.concatenate(arrays, out=host.numpy())
    return host.to(device, non_blocking=True)
