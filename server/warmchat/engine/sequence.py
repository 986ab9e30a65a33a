"""One turn's tokens as the engine sees them."""

from dataclasses import dataclass, field
from typing import Protocol

from warmchat.cache.interface import Claim, Lease
from warmchat.engine.beams import BeamSearch
from warmchat.engine.logits_processor import Steer
from warmchat.engine.placeholders import StandIns
from warmchat.engine.speculative.draft_tokens import Guess, Record
from warmchat.engine.stopping import Reason, StoppingCriterion
from warmchat.sampling.params import Choice, Row, Sampling
from warmchat.sampling.sampler import choose


@dataclass(slots=True)
class Counts:
    cached: int | None = None  # prompt tokens that needed no computing, once that is known
    proposed: int = 0
    accepted: int = 0


@dataclass(slots=True)
class Scoring:
    """The prompt's tokens are to be scored. A cached position has no logits, so those are computed afresh."""

    sampling: Sampling  # says what is wanted of each
    position: int  # of the next to score, and never 0


class Listener(Protocol):
    """Called on the engine's thread, so nothing here may block."""

    def has_room(self) -> bool:
        """False pauses the sequence. Call `Engine.wake` when that changes."""

    def on_queued(self) -> None: ...

    def on_reading(self, done: int, total: int) -> None: ...

    def on_prompt_token(self, position: int, choice: Choice) -> None: ...

    def on_token(self, choice: Choice) -> bool:
        """Return True to end the reply here, with the reason `stop`."""

    def on_end(self, reason: Reason, counts: Counts, error: str | None) -> None:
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
    shared: int = 0  # leading tokens that are the server's own
    draft_tokens: int = 0  # the most to guess at a step
    hidden: int = 0  # leading tokens that the client must learn nothing of
    steer: Steer | None = None
    stand_ins: StandIns | None = None
    scoring: Scoring | None = None  # until it is done
    search: BeamSearch | None = None  # the reply so far is then the leading beam's

    # The engine's own.
    lease: Lease | None = None
    regime: int = 0
    computed: int = 0  # leading tokens that have KV
    queued: bool = False
    restored: bool = False  # lower tiers have been asked since it last ran
    counts: Counts = field(default_factory=Counts)
    draft: list[Guess] = field(default_factory=list)
    checked: int = 0  # how many of those get a row in this step
    record: Record = field(default_factory=Record)

    @property
    def claim(self) -> Claim:
        return Claim(self.owner + bytes([self.regime]), self.session, self.shared)

    @property
    def most_guesses(self) -> int:
        return min(self.draft_tokens, self.criterion.max_tokens - self.generated - 1)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def reply(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def beams(self) -> int:
        """How many are running, which is none until the prompt has been read."""
        return len(self.search.running) if self.search else 0

    @property
    def needs_rows(self) -> bool:
        """Whether its logits must come to the host."""
        return bool(self.steer or self.scoring or self.search or self.sampling.logits)

    def choose(self, logits: Row) -> Choice:
        steered = self.steer.apply(logits, self.reply) if self.steer else None
        return choose(logits, self.sampling, self.generated, steered)

    def follow_leader(self) -> None:
        assert self.search
        leader = self.search.leader
        self.tokens[self.prompt_length :] = leader.tokens
        self.lease, self.computed = leader.lease, len(self.tokens) - 1
