"""One turn's tokens as the engine sees them."""

from dataclasses import dataclass, field
from typing import Protocol

from warmchat.cache.interface import Allocation, CacheKey
from warmchat.engine.beams import BeamSearch
from warmchat.engine.logits_processor import LogitsProcessor
from warmchat.engine.placeholders import PlaceholderEmbeddings
from warmchat.engine.speculative.draft_tokens import AcceptanceRates, DraftToken
from warmchat.engine.stopping import Reason, StoppingCriterion
from warmchat.sampling.params import Choice, LogitsRow, SamplingParams
from warmchat.sampling.sampler import choose


@dataclass(slots=True)
class Counts:
    cached: int | None = None  # prompt tokens that needed no computing, once that is known
    proposed: int = 0
    accepted: int = 0


@dataclass(slots=True)
class Scoring:
    """The prompt's tokens are to be scored. A cached position has no logits, so those are computed afresh."""

    sampling: SamplingParams  # says what is wanted of each
    position: int  # of the next to score, and never 0


class Listener(Protocol):
    """Called on the engine's thread, so nothing here may block."""

    def has_room(self) -> bool:
        """False pauses the sequence. Call `Engine.wake` when that changes."""

    def on_queued(self) -> None: ...

    def on_prefill(self, done: int, total: int) -> None: ...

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
    sampling: SamplingParams
    criterion: StoppingCriterion
    listener: Listener
    alone: bool = False  # run beside no other sequence until the next token is chosen
    shared: int = 0  # leading tokens that are the server's own
    draft_tokens: int = 0  # the most to guess at a step
    hidden: int = 0  # leading tokens that the client must learn nothing of
    logits_processor: LogitsProcessor | None = None
    placeholders: PlaceholderEmbeddings | None = None
    scoring: Scoring | None = None  # until it is done
    search: BeamSearch | None = None  # the reply so far is then the leading beam's

    # The engine's own.
    allocation: Allocation | None = None
    rope_variant: int = 0
    computed: int = 0  # leading tokens that have KV
    queued: bool = False
    restored: bool = False  # lower tiers have been asked since it last ran
    counts: Counts = field(default_factory=Counts)
    draft: list[DraftToken] = field(default_factory=list)
    checked: int = 0  # how many of those get a row in this step
    record: AcceptanceRates = field(default_factory=AcceptanceRates)

    @property
    def cache_key(self) -> CacheKey:
        return CacheKey(self.owner, self.session, self.shared, namespace=self.rope_variant)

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
        return bool(self.logits_processor or self.scoring or self.search or self.sampling.logits)

    def choose(self, logits: LogitsRow) -> Choice:
        steered = self.logits_processor.apply(logits, self.reply) if self.logits_processor else None
        return choose(logits, self.sampling, self.generated, steered)

    def follow_leader(self) -> None:
        assert self.search
        leader = self.search.leader
        self.tokens[self.prompt_length :] = leader.tokens
        self.allocation, self.computed = leader.allocation, len(self.tokens) - 1
