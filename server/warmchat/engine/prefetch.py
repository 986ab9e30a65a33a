"""Read-ahead: prefills prompts that are likely to be sent, with only the time and memory that requests leave over."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from warmchat.cache.interface import Cache
from warmchat.cache.types import Allocation, CacheKey
from warmchat.engine.costs import TokenCost
from warmchat.engine.head_start import HeadStart
from warmchat.engine.placeholders import PlaceholderEmbeddings, WakeWhenDone
from warmchat.engine.sequence import EngineRequest
from warmchat.engine.spans import acquire_whole_spans
from warmchat.runners.interface import MOST_SPAN_TOKENS, Runner, Segment
from warmchat.sampling.params import LogitsRow

MAX_PREFETCHES = 256
MAX_HEAD_STARTS = 64
BUSY_SHARE = 0.04  # of the engine's time, while sequences are decoding
MIN_CREDIT = 3.0  # in tokens; smaller chunks would spend all their time attending to their history
HISTORY_PER_TOKEN = 1000  # attending to this much history costs about as much as one more token


@dataclass(slots=True, eq=False)
class Prefetch:
    tokens: list[int]
    cache_key: CacheKey  # the prefetcher sets the namespace and the exact boundaries
    is_whole: bool = False  # a complete prompt and not just the start of one, so its last logits are kept
    placeholders: PlaceholderEmbeddings | None = None
    reply: Callable[[HeadStart], EngineRequest] | None = None  # makes the request that fills a whole prompt's

    # The prefetcher's state. Each list is None until that stage has started.
    computed: int = 0
    disk_lookups: list[Future[None]] | None = None
    loads: list[Future[bool]] | None = None

    @property
    def is_spare(self) -> bool:
        return self.cache_key.purpose == "spare"

    @property
    def slot(self) -> tuple[str, bool]:
        """A session has at most one spare prefetch, and one other."""
        return self.cache_key.session, self.is_spare


@dataclass(frozen=True, slots=True)
class PrefetchChunk:
    """A prefetch's part of one step."""

    prefetch: Prefetch
    allocation: Allocation
    segment: Segment


class Prefetcher:
    """It holds no allocation between steps, so a request never has to wait for its memory."""

    def __init__(self, runner: Runner, cache: Cache, token_cost: TokenCost, wake_when_done: WakeWhenDone) -> None:
        self._runner, self._cache, self._token_cost, self._wake_when_done = runner, cache, token_cost, wake_when_done
        self.idle_tokens = max(1, runner.shared_step_tokens // 2)  # few, as a new request must wait for the step
        self.prefetches: dict[tuple[str, bool], Prefetch] = {}  # by slot, oldest first
        self.head_starts: dict[str, HeadStart] = {}  # by session, likewise; any thread may look one up
        self._credit = 0.0  # tokens that may be prefetched beside decodes, earned at `BUSY_SHARE`

    def add(self, prefetch: Prefetch) -> None:
        """It replaces the earlier prefetch in its slot."""
        self.drop(*prefetch.slot)
        if prefetch.placeholders and (span := prefetch.placeholders.span_cut_at(len(prefetch.tokens))):
            prefetch.tokens = prefetch.tokens[: span.start]
        self.prefetches[prefetch.slot] = prefetch
        if len(self.prefetches) > MAX_PREFETCHES:
            del self.prefetches[next(iter(self.prefetches))]

    def drop(self, session: str, is_spare: bool = False) -> None:
        self.prefetches.pop((session, is_spare), None)
        if not is_spare:
            self.head_starts.pop(session, None)

    @property
    def has_urgent(self) -> bool:
        return any(not is_spare for _, is_spare in self.prefetches)

    def take_logits(self, session: str, tokens: list[int]) -> LogitsRow | None:
        """The logits after `tokens`, if just that prompt was prefetched whole. Drops the session's prefetch too."""
        kept = self.head_starts.get(session)
        self.drop(session)
        return kept.logits if kept and kept.prompt == tokens else None

    def schedule(self, batch_tokens: int, room: int) -> list[PrefetchChunk]:
        """Chunks for a step that has `batch_tokens` already and `room` for more. Pass each to `finish` afterwards."""
        is_busy = batch_tokens > 0
        budget = self._earn_credit(batch_tokens, room) if is_busy else min(self.idle_tokens, room)
        chunks: list[PrefetchChunk] = []
        for prefetch in sorted(self.prefetches.values(), key=_priority):
            if not self._restore(prefetch) or budget < 1:
                continue
            if chunk := self._next_chunk(prefetch, int(budget), is_busy, is_alone=not (is_busy or chunks)):
                chunks.append(chunk)
                cost = len(chunk.segment.tokens) + chunk.segment.start / HISTORY_PER_TOKEN
                budget -= cost
                if is_busy:
                    self._credit -= cost
        return chunks

    def finish(self, chunk: PrefetchChunk, logits: Sequence[LogitsRow] | None) -> None:
        """`logits` is None if the step failed, and empty unless the chunk completes a whole prompt."""
        prefetch, session = chunk.prefetch, chunk.prefetch.cache_key.session
        failed = logits is None
        prefetch.computed = chunk.allocation.reused if failed else chunk.segment.end
        self._cache.release(chunk.allocation, prefetch.tokens[: prefetch.computed])
        if failed or prefetch.computed == len(prefetch.tokens):
            del self.prefetches[prefetch.slot]
        if logits:
            self.head_starts[session] = HeadStart(prefetch.tokens, logits[0].copy())
            if len(self.head_starts) > MAX_HEAD_STARTS:
                del self.head_starts[next(iter(self.head_starts))]

    def _earn_credit(self, batch_tokens: int, room: int) -> float:
        """Add this step's share to the credit, and return how many tokens the step may prefetch."""
        earned = BUSY_SHARE * self._token_cost.of_step(batch_tokens) / self._token_cost.marginal
        max_credit = max(MIN_CREDIT, min(self.idle_tokens, room, 2 * MIN_CREDIT + earned))
        self._credit = min(self._credit + earned, max_credit)
        return min(self._credit, room) if self._credit >= MIN_CREDIT else 0

    def _cache_query(self, prefetch: Prefetch) -> tuple[list[int], CacheKey]:
        """The tokens and key to ask the cache with.

        The cache never reuses a last token, as its logits are needed. The start of a prompt needs none, so it gets a
        dummy token at its end. That also gives it the RoPE variant of the shortest prompt that can follow from it.
        """
        tokens = prefetch.tokens if prefetch.is_whole else [*prefetch.tokens, 0]
        exact = prefetch.placeholders.last_image_ends if prefetch.placeholders else ()
        return tokens, replace(
            prefetch.cache_key, namespace=self._runner.rope_variant(len(tokens)), exact_boundaries=exact
        )

    def _restore(self, prefetch: Prefetch) -> bool:
        """Look its pages up on disk, then load them from lower tiers, without blocking. True once both are done."""
        if prefetch.disk_lookups is None:
            lookup = self._cache.find_on_disk(*self._cache_query(prefetch))
            prefetch.disk_lookups = [lookup] if lookup else []
            self._wake_when_done(prefetch.disk_lookups)
        if not all(lookup.done() for lookup in prefetch.disk_lookups):
            return False
        if prefetch.loads is None:
            prefetch.loads = self._cache.restore(*self._cache_query(prefetch))
            self._wake_when_done(prefetch.loads)
        if prefetch.loads and all(load.done() for load in prefetch.loads):
            self._cache.poll()  # loads that have finished since the last poll still hold their pages
            prefetch.loads = []
        return not prefetch.loads

    def _next_chunk(
        self, prefetch: Prefetch, max_tokens: int, is_busy: bool, *, is_alone: bool
    ) -> PrefetchChunk | None:
        """None if it cannot run in this step. If it never can, it is dropped as well."""
        placeholders, (asked, cache_key) = prefetch.placeholders, self._cache_query(prefetch)
        allocation = acquire_whole_spans(self._cache, asked, cache_key, placeholders, len(asked))
        if allocation is None:
            del self.prefetches[prefetch.slot]
            return None
        start = allocation.reused
        was_evicted = start < prefetch.computed  # so memory is too short to keep what it computes
        if was_evicted or start >= len(prefetch.tokens):
            self._cache.release(allocation, prefetch.tokens[:start])
            del self.prefetches[prefetch.slot]
            return None
        tokens = prefetch.tokens[start : start + max_tokens]
        if placeholders:
            # Encoding an image is beyond any budget. Start it only for a user who is typing, while the engine is idle.
            is_typing = prefetch.cache_key.purpose == "unsent"
            may_encode = is_typing and not is_busy
            count = placeholders.chunk_length(start, len(tokens), MOST_SPAN_TOKENS if is_alone else 0)
            count = placeholders.ready(start, count, self._wake_when_done if may_encode else None)
            tokens = prefetch.tokens[start : start + count]
            if not tokens:
                self._cache.release(allocation, prefetch.tokens[:start])
                if placeholders.failure or not is_typing:
                    del self.prefetches[prefetch.slot]
                return None
        logits = 1 if prefetch.is_whole and start + len(tokens) == len(prefetch.tokens) else 0
        states = self._cache.plan_states(allocation, prefetch.tokens, range(start, start + len(tokens)))
        variant = allocation.cache_key.namespace
        segment = Segment(tokens, start, allocation.pages, logits, variant, states=states)
        if placeholders:
            placeholders.fill(segment)
        return PrefetchChunk(prefetch, allocation, segment)


def _priority(prefetch: Prefetch) -> tuple[bool, int]:
    """Spare ones last, and else fewest remaining tokens first. A new one may be mostly cached, so it counts as 0."""
    return prefetch.is_spare, len(prefetch.tokens) - prefetch.computed if prefetch.computed else 0
