"""What the engine asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from warmchat.cache.interface import Cache
from warmchat.cache.types import StatePlan
from warmchat.sampling.params import Choice
from warmchat.sampling.sampler import SampleRequest

FAST_PARTS = ("attention", "layers", "graphs", "sampling")  # "layers" and "graphs" need "attention"
MOST_SPAN_TOKENS = 1280  # in a batch that holds one of `Segment.spans`, whatever the runner's `step_tokens`

ImageInput = Literal["axes", "spans", "deepstack"]  # `axis_positions`, `spans`, and `embeddings` of several rows


class DeviceLost(Exception):
    """Nothing can run on the device until the process is restarted."""


class OutOfMemory(Exception):
    """The step did not fit in the device's memory. A smaller one may."""


@dataclass(slots=True)  # not frozen: that takes three times as long to make, and every decoded token needs one
class Segment:
    """Extend one sequence by `tokens`, the first of which has position `start`."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]  # the sequence's page table
    logits: int = 1  # how many of the last tokens have their logits wanted
    rope_variant: int = 0  # see `Runner.rope_variant`
    prompt_length: int = 0  # the stock runner saves a copy of a recurrent state near this position
    # By index, in place of a token's own. Where one has several rows, each further row is added to a layer's output.
    embeddings: Mapping[int, NDArray[np.float32]] = field(default_factory=dict)
    read_only: bool = False  # score tokens that are already cached, and write nothing
    rope_offset: int = 0  # added to positions for RoPE alone: after an image, or so that a check can skip ahead
    states: StatePlan | None = None  # from `Cache.plan_states`
    leaves: Sequence[int] = ()  # the positions of its last tokens, if they are leaves; see `TreeRunner`
    # By index, an image token's time, row and column, which RoPE uses in place of its position.
    axis_positions: Mapping[int, tuple[int, int, int]] = field(default_factory=dict)
    spans: Sequence[range] = ()  # positions of this segment that see each other both ways, in layers that allow it

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


HiddenState = NDArray[np.float32]  # a model's last, after its final norm
LazySample = Callable[[], Choice]  # gives one row's token, or raises if its logits are not finite


class Samples(Protocol):
    """The tokens chosen from a step's logits. The device may still be choosing them."""

    def collect(self) -> list[LazySample]:
        """One for each row. The host samples a row only when its entry is called, so a rejected draft costs nothing."""


class StepOutput(Protocol):
    """A submitted step's logits. They stay on the device, which may still be working, until they are collected."""

    @property
    def hidden(self) -> Iterable[HiddenState]:
        """The state behind each row, if the runner has a `DraftHead`. Read it only after collecting rows or samples."""

    def collect(self, first: int = 0) -> NDArray[np.float32]:
        """The wanted rows in batch order from `first` on, as `[rows, vocabulary]`."""

    def sample(self, draws: Sequence[SampleRequest]) -> Samples:
        """Choose a token from each of the first `len(draws)` rows, wherever the runner does that fastest."""


@dataclass(frozen=True, slots=True)
class HostSamples:
    output: StepOutput
    draws: Sequence[SampleRequest]

    def collect(self) -> list[LazySample]:
        return [partial(draw.choose, row) for row, draw in zip(self.output.collect(), self.draws, strict=False)]


@dataclass(frozen=True, slots=True)
class HostOutput:
    rows: NDArray[np.float32]
    hidden: Iterable[HiddenState] = ()

    def collect(self, first: int = 0) -> NDArray[np.float32]:
        return self.rows[first:]

    def sample(self, draws: Sequence[SampleRequest]) -> Samples:
        return HostSamples(self, draws)


class Runner(Protocol):
    name: str
    device: str
    precision: str
    vocabulary: int  # token ids lie below this
    token_bytes: int  # KV memory for one token
    state_bytes: int  # one recurrent state, which a sequence needs whatever its length
    step_tokens: int  # the most tokens in one batch
    shared_step_tokens: int  # the most prompt tokens in a batch that also decodes
    image_inputs: Collection[ImageInput] = ()  # the parts of a `Segment` that it honours

    def open_cache(self, memory: int) -> Cache:
        """Drop any KV, and set aside at most `memory` bytes for it."""

    def rope_variant(self, length: int) -> int:
        """Which RoPE table a sequence of this length uses. KV computed under one variant is wrong under another."""

    def submit(self, batch: Sequence[Segment]) -> StepOutput:
        """Collect the result before submitting again."""

    def close(self) -> None: ...


class HeadInput(NamedTuple):
    """One sequence's part of a draft head's step."""

    token: int  # its newest token, which has no KV yet, or else its latest draft token
    hidden: HiddenState  # the state from whose logits that token was chosen
    computed: int  # how many of its tokens have KV
    drafted: int
    pages: Sequence[int]  # with room for the draft
    rope_variant: int
    rope_offset: int = 0


class DraftHead(Protocol):
    """Guesses a model's next token from its last hidden state. It works in the model's own KV pages."""

    def step(self, batch: Sequence[HeadInput], wanted: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The logits and the next hidden state for each input. Tokens from id `wanted` on may be left out."""


class TreeRunner(Runner, ABC):
    """A runner that can verify a second choice beside a draft token.

    Such a leaf is computed as if it stood in place of the segment's token at its position. Its KV is written after
    the others', where no other token of the step reads it.
    """

    @abstractmethod
    def takes_leaves(self, start: int, end: int) -> bool:
        """Whether a segment of this extent may have leaves."""

    @abstractmethod
    def move_kv(self, pages: Sequence[int], source: int, target: int) -> None:
        """Copy the KV of an accepted leaf to the position that it stands for."""


class Accelerated(Runner, ABC):
    """A runner with optional fast parts (see FAST_PARTS), each of which can be switched off."""

    parts: dict[str, bool]

    @abstractmethod
    def switch(self, part: str, on: bool) -> None: ...

    @abstractmethod
    def warm_up(self) -> None:
        """Compile, capture and allocate now whatever would otherwise slow the first steps on the open cache."""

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
