"""What the engine asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from warmchat.cache.interface import Cache
from warmchat.sampling.params import Choice, Draw
from warmchat.sampling.sampler import choose

FAST_PARTS = ("attention", "layers", "graphs", "sampling")  # the middle two need the first


class DeviceLost(Exception):
    """Nothing can run on the device until the process is restarted."""


class OutOfMemory(Exception):
    """The step did not fit in the device's memory. A smaller one may."""


@dataclass(frozen=True, slots=True)
class Segment:
    """Extend one sequence by `tokens`, the first of which has position `start`."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]  # from the sequence's lease
    logits: int = 1  # how many of the last rows' logits are wanted
    rope_variant: int = 0  # see `Runner.regime`
    prompt_length: int = 0  # a runner that cannot go back to just any length saves its state near here
    embeddings: Mapping[int, NDArray[np.float32]] = field(default_factory=dict)  # by index, in place of a token's own
    read_only: bool = False  # score tokens that are already cached, and write nothing

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


Pick = Callable[[], Choice]  # gives one row's token, or raises if its logits are not finite


class Samples(Protocol):
    """The tokens chosen from a step's logits. The device may still be choosing them."""

    def collect(self) -> list[Pick]:
        """One for each row. The host samples a row only when its pick is called, so a rejected draft costs nothing."""


class StepOutput(Protocol):
    """A submitted step's logits. They stay on the device, which may still be working, until they are collected."""

    def collect(self, first: int = 0) -> NDArray[np.float32]:
        """The wanted rows in batch order from `first` on, as `[rows, vocabulary]`."""

    def sample(self, draws: Sequence[Draw]) -> Samples:
        """Choose a token from each of the first `len(draws)` rows, wherever the runner does that fastest."""


@dataclass(frozen=True, slots=True)
class HostSamples:
    output: StepOutput
    draws: Sequence[Draw]

    def collect(self) -> list[Pick]:
        return [partial(choose, row, *draw) for row, draw in zip(self.output.collect(), self.draws, strict=False)]


@dataclass(frozen=True, slots=True)
class HostOutput:
    rows: NDArray[np.float32]

    def collect(self, first: int = 0) -> NDArray[np.float32]:
        return self.rows[first:]

    def sample(self, draws: Sequence[Draw]) -> Samples:
        return HostSamples(self, draws)


class Runner(Protocol):
    name: str
    device: str
    precision: str
    vocabulary: int  # token ids lie below this
    token_bytes: int  # KV memory for one token
    step_tokens: int  # the most tokens in one batch
    shared_step_tokens: int  # the most prompt tokens in a batch that also decodes

    def open_cache(self, memory: int) -> Cache:
        """Drop any KV, and set aside at most `memory` bytes for it."""

    def rope_variant(self, length: int) -> int:
        """Names the position encoding of a sequence this long. KV is only good within its own regime."""

    def submit(self, batch: Sequence[Segment]) -> StepOutput:
        """Collect the result before submitting again."""

    def close(self) -> None: ...


class Accelerated(Runner, ABC):
    """A runner with fast parts, each of which can be off."""

    parts: dict[str, bool]

    @abstractmethod
    def switch(self, part: str, on: bool) -> None: ...

    @abstractmethod
    def rehearse(self) -> None:
        """Do whatever would slow the first steps on the present cache."""

    @abstractmethod
    def upload_logits(self, rows: NDArray[np.float32]) -> StepOutput:
        """These rows as if a step had produced them, so that the device's sampler can be checked."""

    @property
    @abstractmethod
    def can_overlap(self) -> bool:
        """Whether `submit` takes `after`."""

    @abstractmethod
    def submit(self, batch: Sequence[Segment], after: Samples | None = None) -> StepOutput:
        """With `after`, each segment's one token is taken from there, and the host need not have seen it yet."""


def fast_parts(runner: Runner) -> dict[str, bool]:
    return runner.parts if isinstance(runner, Accelerated) else {}
