"""Work that nobody is waiting for yet: prompts that are likely to come. It gets only what turns leave over."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from warmchat.cache.interface import Allocation, Cache, CacheKey
from warmchat.engine.costs import TokenCost
from warmchat.engine.placeholders import PlaceholderEmbeddings, WakeWhenDone
from warmchat.runners.interface import Runner, Segment
from warmchat.sampling.params import LogitsRow

MOST_READINGS = 256
MOST_ANSWERS = 64
BUSY_SHARE = 0.04  # of the engine's time, while replies are running
LEAST_CREDIT = 3.0  # tokens; smaller chunks would spend it all on reading their history
HISTORY_PER_TOKEN = 1000  # attending to this much history costs about as much as one more token


@dataclass(slots=True, eq=False)
class Prefetch:
    tokens: list[int]
    cache_key: CacheKey
    is_whole: bool = False  # it is a whole prompt, so its last logits are kept
    placeholders: PlaceholderEmbeddings | None = None

    # The reader's own.
    computed: int = 0
    lookups: list[Future[None]] | None = None
    restoring: list[Future[bool]] | None = None


@dataclass(frozen=True, slots=True)
class PrefetchChunk:
    prefetch: Prefetch
    allocation: Allocation
    segment: Segment


class Prefetcher:
    """It holds no lease between steps, so a turn never has to wait for its memory."""

    def __init__(self, runner: Runner, cache: Cache, token_cost: TokenCost, watch: WakeWhenDone) -> None:
        self._runner, self._cache, self._token_cost, self._watch = runner, cache, token_cost, watch
        self._idle_tokens = max(1, runner.shared_step_tokens // 2)  # a turn that arrives waits for this many
        self.prefetches: dict[str, Prefetch] = {}  # by session, oldest first
        self._answers: dict[str, tuple[list[int], LogitsRow]] = {}
        self._credit = 0.0

    def add(self, prefetch: Prefetch) -> None:
        """It replaces the session's last one."""
        self.drop(session := prefetch.cache_key.session)
        self.prefetches[session] = prefetch
        if len(self.prefetches) > MOST_READINGS:
            del self.prefetches[next(iter(self.prefetches))]

    def drop(self, session: str) -> None:
        self.prefetches.pop(session, None)
        self._answers.pop(session, None)

    def take_logits(self, session: str, tokens: list[int]) -> LogitsRow | None:
        """The logits that follow `tokens`, if those were read whole. The session's reading ends either way."""
        read, logits = self._answers.get(session, (None, None))
        self.drop(session)
        return logits if read == tokens else None

    def schedule(self, rows: int, room: int) -> list[PrefetchChunk]:
        """Chunks for a step in which turns have `rows`, with `room` for more. Each must go to `finish`."""
        budget = float(min(self._idle_tokens, room))
        if rows:
            earned = BUSY_SHARE * self._token_cost.of_step(rows) / self._token_cost.late
            self._credit = min(self._credit + earned, max(LEAST_CREDIT, min(budget, 2 * LEAST_CREDIT + earned)))
            budget = min(self._credit, room) if self._credit >= LEAST_CREDIT else 0
        chunks = []
        for prefetch in sorted(
            self.prefetches.values(), key=lambda each: each.computed and len(each.tokens) - each.computed
        ):
            if self._is_restored(prefetch) and budget >= 1 and (chunk := self._chunk(prefetch, int(budget), rows)):
                chunks.append(chunk)
                cost = len(chunk.segment.tokens) + chunk.segment.start / HISTORY_PER_TOKEN
                budget -= cost
                self._credit -= cost if rows else 0
        return chunks

    def finish(self, chunk: PrefetchChunk, logits: Sequence[LogitsRow] | None) -> None:
        """`logits` are None if the step failed."""
        prefetch, session = chunk.prefetch, chunk.prefetch.cache_key.session
        prefetch.computed = chunk.allocation.reused if logits is None else chunk.segment.end
        self._cache.release(chunk.allocation, prefetch.tokens[: prefetch.computed])
        if logits is None or prefetch.computed == len(prefetch.tokens):
            del self.prefetches[session]
        if logits:
            self._answers[session] = (prefetch.tokens, logits[0].copy())
            if len(self._answers) > MOST_ANSWERS:
                del self._answers[next(iter(self._answers))]

    def _wanted(self, prefetch: Prefetch) -> tuple[list[int], CacheKey]:
        """The cache never reuses a last token, so one is added where no logits are needed."""
        tokens = prefetch.tokens if prefetch.is_whole else [*prefetch.tokens, 0]
        return tokens, replace(prefetch.cache_key, namespace=self._runner.rope_variant(len(tokens)))

    def _is_restored(self, prefetch: Prefetch) -> bool:
        if prefetch.lookups is None:
            lookup = self._cache.look_for(*self._wanted(prefetch))
            prefetch.lookups = [lookup] if lookup else []
            self._watch(prefetch.lookups)
        if not all(map(Future.done, prefetch.lookups)):
            return False
        if prefetch.restoring is None:
            self._watch(restoring := self._cache.restore(*self._wanted(prefetch)))
            prefetch.restoring = restoring
        if prefetch.restoring and all(load.done() for load in prefetch.restoring):
            self._cache.poll()  # they may have finished since it was last tended, and would still hold their pages
            prefetch.restoring = []
        return not prefetch.restoring

    def _chunk(self, prefetch: Prefetch, most: int, rows: int) -> PrefetchChunk | None:
        tokens, allocation = prefetch.tokens, self._cache.acquire(*self._wanted(prefetch))
        # If what it had read is gone, memory is too short for it.
        if allocation is None or not prefetch.computed <= allocation.reused < len(tokens):
            if allocation:
                self._cache.release(allocation, tokens[: allocation.reused])
            del self.prefetches[prefetch.cache_key.session]
            return None
        own, placeholders = tokens[allocation.reused : allocation.reused + most], prefetch.placeholders
        # Encoding an image is beyond any budget. It is begun only for someone who is typing, while no turn runs.
        is_typed = prefetch.cache_key.purpose == "unsent"
        if placeholders and not (own := own[: placeholders.ready(own, self._watch if is_typed and not rows else None)]):
            self._cache.release(allocation, tokens[: allocation.reused])
            if placeholders.failure or not is_typed:
                del self.prefetches[prefetch.cache_key.session]
            return None
        logits = int(prefetch.is_whole and allocation.reused + len(own) == len(tokens))
        own, embeddings = placeholders.resolve(own) if placeholders else (own, {})
        rope_variant = allocation.cache_key.namespace
        return PrefetchChunk(
            prefetch,
            allocation,
            Segment(own, allocation.reused, allocation.pages, logits, rope_variant, embeddings=embeddings),
        )
