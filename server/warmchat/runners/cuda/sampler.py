"""Chooses a step's tokens on the device, and brings them to the host in one transfer."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from warmchat.runners.cuda.kernels import sampling as kernels
from warmchat.runners.hf.torch_model import device_errors, rows_to_host, staging
from warmchat.runners.interface import LazySample
from warmchat.sampling.params import Choice, SampleRequest
from warmchat.sampling.sampler import NOT_FINITE

FLOOR_BLOCK, NOISE_BLOCK = 4096, 1024
SIGNIFICANT_BITS = {torch.bfloat16: 16, torch.float16: 19}  # of the float32 that holds one


def _upload(draws: Sequence[SampleRequest], device: torch.device) -> Tensor:
    host = staging((len(draws), 6), torch.int64, device)
    table = host.numpy()
    table[:, :3] = [(each.seed, position, each.top_k) for each, position in draws]
    table.view(np.float64)[:, 3:] = [
        (each.temperature, each.top_p, -each.temperature * math.log(each.min_p) if each.min_p else math.inf)
        for each, _ in draws
    ]
    return host.to(device, non_blocking=True)


def _tokens(logits: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's token and its highest logit."""
    rows, vocabulary = logits.shape
    blocks = triton.cdiv(vocabulary, NOISE_BLOCK)
    tops, floors = logits.new_empty(rows, dtype=torch.float32), draws.new_empty(rows)
    scores, tokens = logits.new_empty((rows, blocks), dtype=torch.float64), draws.new_empty((rows, blocks))
    bits, block = SIGNIFICANT_BITS.get(logits.dtype, 32), min(FLOOR_BLOCK, triton.next_power_of_2(vocabulary))
    kernels.find_floors[rows,](logits, draws, tops, floors, BITS=bits, VOCABULARY=vocabulary, BLOCK=block, num_warps=16)
    kernels.best_of_blocks[rows, blocks](
        logits, draws, tops, floors, scores, tokens, VOCABULARY=vocabulary, BLOCK=NOISE_BLOCK
    )
    return tokens.gather(1, scores.argmax(1, keepdim=True))[:, 0], tops


class DeviceSamples:
    def __init__(self, logits: Tensor, draws: Sequence[SampleRequest]) -> None:
        logits = logits.contiguous()
        self._counts = [each.logprobs for each, _ in draws]
        self.tokens, tops = _tokens(logits, _upload(draws, logits.device))
        columns = [self.tokens[:, None], tops[:, None]]
        if wanted := [count for count in self._counts if count is not None]:
            scores = logits.float().log_softmax(1)
            columns += [scores.gather(1, columns[0]), *scores.topk(min(max(wanted), logits.shape[1]), dim=1)]
        table = torch.cat([column.float() for column in columns], dim=1)  # which holds any token id exactly
        self._table = staging(table.shape, table.dtype, logits.device).copy_(table, non_blocking=True)
        self._arrived = torch.cuda.current_stream().record_event() if logits.is_cuda else None

    def collect(self) -> list[LazySample]:
        if self._arrived:
            with device_errors(self.tokens.device):
                self._arrived.synchronize()
        return [partial(_choice, row, count) for row, count in zip(self._table.tolist(), self._counts, strict=True)]


@dataclass(frozen=True, slots=True)
class DeviceOutput:
    """Logits that are sampled where they are. Only the rows that are collected go to the host."""

    rows: Tensor
    on_device: Callable[[], AbstractContextManager[None]]

    def collect(self, first: int = 0) -> NDArray[np.float32]:
        return rows_to_host(self.rows[first:])

    def sample(self, draws: Sequence[SampleRequest]) -> DeviceSamples:
        with self.on_device():
            return DeviceSamples(self.rows[: len(draws)], draws)


def _choice(row: list[float], count: int | None) -> Choice:
    token, top, *scores = row
    if not math.isfinite(top):
        raise FloatingPointError(NOT_FINITE)
    if count is None:
        return Choice(int(token))
    half = len(scores) // 2
    pairs = [
        (int(other), score)
        for score, other in zip(scores[1:], scores[1 + half :], strict=False)
        if math.isfinite(score)
    ]
    return Choice(int(token), scores[0], tuple(sorted(pairs, key=lambda pair: (-pair[1], pair[0]))[:count]))
