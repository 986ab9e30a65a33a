"""One turn's tokens as the engine sees them."""

from dataclasses import dataclass
from typing import Protocol

from warmchat.cache.interface import Lease
from warmchat.engine.sampling import Choice, Sampling
from warmchat.engine.stopping import Reason, StoppingCriterion


class Listener(Protocol):
    """Called on the engine's thread, so nothing here may block."""

    def has_room(self) -> bool:
        """False pauses the sequence. Call `Engine.wake` when that changes."""

    def on_queued(self) -> None: ...

    def on_reading(self, done: int, total: int) -> None: ...

    def on_token(self, choice: Choice) -> bool:
        """Return True to end the reply here, with the reason `stop`."""

    def on_end(self, reason: Reason, cached_tokens: int, error: str | None) -> None:
        """Called exactly once, unless the engine is closed first."""


@dataclass(slots=True, eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then the reply so far
    prompt_length: int
    owner: bytes  # only sequences of one owner share KV, and owners share the engine fairly
    session: str
    sampling: Sampling
    criterion: StoppingCriterion
    listener: Listener
    alone: bool = False  # run beside no other sequence until the next token is chosen

    # The scheduler's own.
    lease: Lease | None = None
    regime: int = 0
    computed: int = 0  # leading tokens that have KV
    cached: int | None = None  # prompt tokens that needed no computing
    queued: bool = False

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed
