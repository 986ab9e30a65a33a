"""A sequence: the request that the engine was given, and the engine's state for it."""

from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Protocol

from warmchat.cache.types import Allocation, CacheKey, Purpose
from warmchat.engine.beams import BeamSearch
from warmchat.engine.logits_processor import LogitsProcessor
from warmchat.engine.placeholders import PlaceholderEmbeddings
from warmchat.engine.speculative.draft_tokens import DraftState
from warmchat.engine.speculative.translation import Translation
from warmchat.engine.stopping import Reason, StoppingCriterion
from warmchat.sampling.params import Choice, LogitsRow, SamplingParams
from warmchat.sampling.sampler import SampleRequest


@dataclass(slots=True)
class Counts:
    """What the engine contributes to a reply's usage."""

    cached: int | None = None  # prompt tokens whose KV was reused; None until the sequence first runs
    proposed: int = 0  # draft tokens that were verified
    accepted: int = 0

    def followed_by(self, later: "Counts") -> "Counts":
        """For a reply that went on in a later request, whose prompt was the same."""
        cached = later.cached if self.cached is None else self.cached
        return Counts(cached, self.proposed + later.proposed, self.accepted + later.accepted)


class Listener(Protocol):
    """Receives a sequence's output. It is called on the engine's thread, so nothing here may block."""

    def has_room(self) -> bool:
        """Back-pressure: False pauses the sequence. Call `Engine.wake` when there is room again."""

    def on_queued(self) -> None: ...

    def on_prefill(self, done: int, total: int) -> None: ...

    def on_prompt_token(self, position: int, choice: Choice) -> None: ...

    def on_token(self, choice: Choice) -> bool:
        """Return True to end the reply here, with the reason `stop`."""

    def on_end(self, reason: Reason, counts: Counts, error: str | None) -> None:
        """Called exactly once, unless the engine is closed first."""


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """The inputs for one reply. Submit it once: its criterion, listener and beam search belong to that reply."""

    prompt: list[int]
    owner: bytes  # the cache's salt, so only one owner's sequences share KV; also the unit of fair scheduling
    session: str
    sampling: SamplingParams
    criterion: StoppingCriterion
    listener: Listener
    replay: tuple[int, ...] = ()  # the start of a reply that is being resumed; a beam search is given its own
    run_alone: bool = False  # batch it with nothing else until its next token, to see whether it causes a failure
    shared_length: int = 0  # leading tokens that are the server's system prompt, whose KV all owners share
    boundaries: tuple[int, ...] = ()  # see `CacheKey`
    hidden_length: int = 0  # leading tokens that the client must learn nothing about
    max_draft_tokens: int = 0  # per step
    translation: Translation | None = None  # for a draft model that has another tokenizer
    logits_processor: LogitsProcessor | None = None
    placeholders: PlaceholderEmbeddings | None = None
    score_prompt: SamplingParams | None = None  # what to report for each prompt token but the hidden ones and the next
    max_scored_tokens: int | None = None  # per step
    search: BeamSearch | None = None
    is_background: bool = False  # it is cancelled as soon as there is a request or a prefetch that is not
    is_unsent: bool = False  # a background request whose prompt has been typed but not sent


class Status(Enum):
    """Only the scheduler changes it."""

    WAITING = auto()  # queued for admission: new, or preempted
    RESTORING = auto()  # its KV is being looked up on disk, or loaded from a lower tier
    RUNNING = auto()  # it has an allocation
    FINISHED = auto()


@dataclass(slots=True)
class ScoringState:
    """Progress in scoring the prompt. The cache keeps no logits, so tokens still to be scored are always prefilled."""

    sampling: SamplingParams
    position: int  # of the next token to score; never 0, as nothing predicts the first token


@dataclass(slots=True, eq=False)
class Sequence:
    """Once the engine has it, only the engine's thread changes it."""

    request: EngineRequest
    tokens: list[int]  # the prompt, then the reply so far (in a beam search, the leading beam's)
    prompt_length: int
    rope_variant: int  # the one that its KV is computed under
    run_alone: bool  # as requested, until the next token is emitted
    computed: int = 0  # leading tokens that have KV
    counts: Counts = field(default_factory=Counts)

    # Scheduling.
    status: Status = Status.WAITING
    allocation: Allocation | None = None  # while it is running
    reported_queued: bool = False  # the listener has been told of the present wait
    restore_started: bool = False  # lower tiers have been asked for its KV since it last ran
    is_kept: bool = True  # see `CacheKey`

    # One state object for each feature.
    draft: DraftState = field(default_factory=DraftState)
    scoring: ScoringState | None = None  # until the whole prompt is scored
    search: BeamSearch | None = None

    @classmethod
    def from_request(cls, request: EngineRequest, rope_variant: int) -> "Sequence":
        scoring = ScoringState(request.score_prompt, request.hidden_length + 1) if request.score_prompt else None
        return cls(
            request=request,
            tokens=[*request.prompt, *request.replay],
            prompt_length=len(request.prompt),
            rope_variant=rope_variant,
            run_alone=request.run_alone,
            scoring=scoring,
            search=request.search,
        )

    @property
    def cache_key(self) -> CacheKey:
        request = self.request
        purpose: Purpose = "unsent" if request.is_unsent else "spare" if request.is_background else "turn"
        return CacheKey(
            request.owner,
            request.session,
            request.shared_length,
            purpose,
            self.rope_variant,
            request.boundaries,
            self.is_kept,
            self.prompt_length if request.is_unsent else 0,
            request.placeholders.last_image_ends if request.placeholders else (),
        )

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def pending(self) -> int:
        """How many tokens have no KV yet: 1 while decoding, more during a prefill."""
        return len(self.tokens) - self.computed

    @property
    def reply(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def rope_offset(self) -> int:
        """For the tokens of its reply. An image may take fewer RoPE positions than it has tokens."""
        placeholders = self.request.placeholders
        return placeholders.rope_offset(self.prompt_length) if placeholders else 0

    @property
    def beam_count(self) -> int:
        """How many beams are running. There are none until the prompt is prefilled."""
        return len(self.search.running) if self.search else 0

    @property
    def needs_host_logits(self) -> bool:
        """If not, the runner samples for it, and its logits may stay on the device."""
        return bool(self.scoring or self.search or self.request.sampling.needs_host)

    def draw(self, row: int = 0) -> SampleRequest:
        """How to choose a token from this row of the sequence's logits. Each row but the first follows draft tokens."""
        if not (row or self.request.logits_processor):  # as for most tokens
            return SampleRequest(self.request.sampling, self.generated)
        processor, drafted = self.request.logits_processor, self.draft.path(row) if row else []
        edits = partial(processor.edits, self.reply + drafted) if processor else None
        return SampleRequest(self.request.sampling, self.generated + len(drafted), edits)

    def sample(self, logits: LogitsRow) -> Choice:
        """Choose the next token on the host."""
        return self.draw().choose(logits)

    def follow_leading_beam(self) -> None:
        assert self.search
        leader = self.search.leader
        self.tokens[self.prompt_length :] = leader.tokens
        self.allocation = leader.allocation
        self.computed = len(self.tokens) - 1
