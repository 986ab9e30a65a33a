"""Chooses a step's tokens on the device, and brings them to the host in one transfer."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmchat.runners.cuda.kernels import sampling as kernels
from warmchat.runners.cuda.logit_edits import apply_edits
from warmchat.runners.cuda.ops.sizes import tile_count
from warmchat.runners.hf.torch_model import device_errors, rows_to_host, staging
from warmchat.runners.interface import HiddenState, LazySample
from warmchat.sampling.edits import LogitEdits
from warmchat.sampling.params import Choice, NoiseKeys, SamplingParams
from warmchat.sampling.sampler import NOT_FINITE, NoChoice, SampleRequest

BLOCK = 1024  # of a row, for one program


def _upload(draws: Sequence[SampleRequest], vocabulary: int, device: torch.device) -> Tensor:
    """See `kernels.FIELDS`."""
    host = staging((len(draws), kernels.FIELDS.value), torch.int64, device)
    table, reals = host.numpy(), kernels.TEMPERATURE.value
    table[:, :reals] = [
        (each.seed, position, each.top_k if each.top_k < vocabulary else 0, kernels.LAST_KEY.value, 0, 0)
        for each, position, _ in draws
    ]
    table.view(np.float64)[:, reals:] = [
        (each.temperature, each.top_p, -math.log(each.min_p) if each.min_p else math.inf) for each, _, _ in draws
    ]
    return host.to(device, non_blocking=True)


class DeviceNoiseKeys:
    """Keeps a model's noise keys on its device. All of a step's draws have the same ones."""

    def __init__(self) -> None:
        self._host: NoiseKeys | None = None
        self._device: Tensor | None = None

    def for_step(self, logits: Tensor, draws: Sequence[SampleRequest]) -> Tensor:
        keys = draws[0].sampling.noise_keys
        if self._device is None or keys is not self._host:
            table = torch.arange(logits.shape[1]) if keys is None else torch.from_numpy(keys)
            self._host, self._device = keys, table.to(logits.device)
        return self._device


def _tokens(logits: Tensor, draws: Sequence[SampleRequest], noise_keys: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's token and its highest logit, as columns."""
    rows, vocabulary = logits.shape
    table, tops, blocks = _upload(draws, vocabulary, logits.device), logits.amax(1), tile_count(vocabulary, BLOCK)
    random = [each.sampling for each in draws if each.sampling.temperature > 0]
    searches = {True: any(each.top_k for each in random), False: any(each.top_p < 1 for each in random)}
    for by_count in (kind for kind, is_wanted in searches.items() if is_wanted):
        for is_fine, histograms in zip((False, True), table.new_zeros((2, rows, kernels.BINS.value)), strict=True):
            search = {"BY_COUNT": by_count, "FINE": is_fine}
            kernels.count_keys[rows, blocks](
                logits, tops, table, histograms, **search, VOCABULARY=vocabulary, BLOCK=BLOCK
            )
            kernels.choose_bin[rows,](table, histograms, **search, num_warps=8)
    scores, tokens = logits.new_empty((rows, blocks), dtype=torch.float32), table.new_empty((rows, blocks))
    kernels.best_of_blocks[rows, blocks](
        logits, tops, table, noise_keys, scores, tokens, VOCABULARY=vocabulary, BLOCK=BLOCK
    )
    return tokens.gather(1, scores.argmax(1, keepdim=True)), tops[:, None]


class DeviceSamples:
    def __init__(
        self, logits: Tensor, draws: Sequence[SampleRequest], noise_keys: DeviceNoiseKeys | None = None
    ) -> None:
        """The forward pass is still running when this is called, so the rows' edits are worked out beside it."""
        logits = logits.contiguous()
        self._counts = [each.sampling.logprobs for each in draws]
        self._edits: dict[int, LogitEdits] = {}
        self._failures: dict[int, Exception] = {}  # they matter only if their row is used, which a draft's may not be
        for row, draw in enumerate(draws):
            if draw.edits:
                try:
                    self._edits[row] = draw.edits()
                except Exception as error:
                    self._failures[row] = error
        keys = (noise_keys or DeviceNoiseKeys()).for_step(logits, draws)
        columns = list(_tokens(apply_edits(logits, self._edits) if self._edits else logits, draws, keys))
        self.tokens = columns[0][:, 0]
        if wanted := [count for count in self._counts if count is not None]:
            scores = logits.log_softmax(1, dtype=torch.float32)
            columns += [scores.gather(1, columns[0]), *scores.topk(min(max(wanted), logits.shape[1]), dim=1)]
        table = torch.cat([column.float() for column in columns], dim=1)  # which holds any token id exactly
        self._table = staging(table.shape, table.dtype, logits.device).copy_(table, non_blocking=True)
        self._arrived = torch.cuda.current_stream().record_event() if logits.is_cuda else None

    def collect(self) -> list[LazySample]:
        if self._arrived:
            with device_errors(self.tokens.device):
                self._arrived.synchronize()
        return [partial(self._choice, index, row) for index, row in enumerate(self._table.tolist())]

    def _choice(self, index: int, row: list[float]) -> Choice:
        (token, top, *scores), count = row, self._counts[index]
        if index in self._failures:
            raise self._failures[index]
        if not math.isfinite(top):
            raise NoChoice() if top == -math.inf and index in self._edits else FloatingPointError(NOT_FINITE)
        if count is None:
            return Choice(int(token))
        values, others = scores[1 : 1 + len(scores) // 2], scores[1 + len(scores) // 2 :]
        pairs = [(int(other), score) for score, other in zip(values, others, strict=True) if math.isfinite(score)]
        return Choice(int(token), scores[0], tuple(sorted(pairs, key=lambda pair: (-pair[1], pair[0]))[:count]))


@dataclass(frozen=True, slots=True)
class DeviceOutput:
    """Logits that are sampled where they are. Only the rows that are collected go to the host."""

    rows: Tensor
    on_device: Callable[[], AbstractContextManager[None]]
    noise_keys: DeviceNoiseKeys
    hidden: Iterable[HiddenState] = ()

    def collect(self, first: int = 0) -> NDArray[np.float32]:
        return rows_to_host(self.rows[first:])

    def sample(self, draws: Sequence[SampleRequest]) -> DeviceSamples:
        with self.on_device():
            return DeviceSamples(self.rows[: len(draws)], draws, self.noise_keys)


def rehearsal_draws(rows: int, vocabulary: int, *, with_edits: bool) -> list[SampleRequest]:
    """Draws that use every kernel of the sampler, and as much memory as any."""
    token, value = np.zeros(1, np.int32), np.ones(1, np.float32)
    edits = LogitEdits(token, value, token, 1.5, token, value, np.full(tile_count(vocabulary, 8), 255, np.uint8))
    sampling = SamplingParams(1.0, top_k=2, top_p=0.9, logprobs=1)
    return [SampleRequest(sampling, 0, (lambda: edits) if with_edits else None)] * rows
