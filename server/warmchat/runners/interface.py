"""What the engine asks of a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from warmchat.cache.interface import Cache


class Unsuitable(Exception):
    """This runner would get the model wrong, or cannot run here. The message says why."""


@dataclass(frozen=True, slots=True)
class Segment:
    """Extend one sequence by `tokens`, the first of which has position `start`."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]  # from the sequence's lease
    logits: int = 1  # how many of the last rows' logits are wanted
    regime: int = 0  # see `Runner.regime`
    prompt_length: int = 0  # a runner that cannot go back to just any length saves its state near here
    embeddings: Mapping[int, NDArray[np.float32]] = field(default_factory=dict)  # by index, in place of a token's own
    read_only: bool = False  # score tokens that are already cached, and write nothing

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Logits(Protocol):
    """A submitted step's result. It stays on the device, which may still be working, until it is collected."""

    def collect(self) -> NDArray[np.float32]:
        """The wanted rows in batch order, as `[rows, vocabulary]`."""


@dataclass(frozen=True, slots=True)
class HostLogits:
    rows: NDArray[np.float32]

    def collect(self) -> NDArray[np.float32]:
        return self.rows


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

    def regime(self, length: int) -> int:
        """Names the position encoding of a sequence this long. KV is only good within its own regime."""

    def submit(self, batch: Sequence[Segment]) -> Logits: ...

    def close(self) -> None: ...
