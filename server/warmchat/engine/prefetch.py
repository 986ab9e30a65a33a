"""Work that nobody is waiting for yet: prompts that are likely to come. It gets only what turns leave over."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from warmchat.cache.interface import Cache, Claim, Lease
from warmchat.engine.costs import RowCost
from warmchat.engine.placeholders import StandIns, Watch
from warmchat.runners.interface import Runner, Segment
from warmchat.sampling.params import Row

MOST_READINGS = 256
MOST_ANSWERS = 64
BUSY_SHARE = 0.04  # of the engine's time, while replies are running
LEAST_CREDIT = 3.0  # tokens; smaller chunks would spend it all on reading their history
HISTORY_PER_TOKEN = 1000  # attending to this much history costs about as much as one more token


@dataclass(slots=True, eq=False)
class Reading:
    tokens: list[int]
    claim: Claim
    is_whole: bool = False  # it is a whole prompt, so its last logits are kept
    stand_ins: StandIns | None = None

    # The reader's own.
    computed: int = 0
    lookups: list[Future[None]] | None = None
    restoring: list[Future[bool]] | None = None


@dataclass(frozen=True, slots=True)
class Chunk:
    reading: Reading
    lease: Lease
    segment: Segment


class Reader:
    """It holds no lease between steps, so a turn never has to wait for its memory."""

    def __init__(self, runner: Runner, cache: Cache, row_cost: RowCost, watch: Watch) -> None:
        self._runner, self._cache, self._row_cost, self._watch = runner, cache, row_cost, watch
        self._idle_tokens = max(1, runner.shared_step_tokens // 2)  # a turn that arrives waits for this many
        self.readings: dict[str, Reading] = {}  # by session, oldest first
        self._answers: dict[str, tuple[list[int], Row]] = {}
        self._credit = 0.0

    def add(self, reading: Reading) -> None:
        """It replaces the session's last one."""
        self.drop(session := reading.claim.session)
        self.readings[session] = reading
        if len(self.readings) > MOST_READINGS:
            del self.readings[next(iter(self.readings))]

    def drop(self, session: str) -> None:
        self.readings.pop(session, None)
        self._answers.pop(session, None)

    def take_answer(self, session: str, tokens: list[int]) -> Row | None:
        """The logits that follow `tokens`, if those were read whole. The session's reading ends either way."""
        read, logits = self._answers.get(session, (None, None))
        self.drop(session)
        return logits if read == tokens else None

    def plan(self, rows: int, room: int) -> list[Chunk]:
        """Chunks for a step in which turns have `rows`, with `room` for more. Each must go to `finish`."""
        budget = float(min(self._idle_tokens, room))
        if rows:
            earned = BUSY_SHARE * self._row_cost.of_step(rows) / self._row_cost.late
            self._credit = min(self._credit + earned, max(LEAST_CREDIT, min(budget, 2 * LEAST_CREDIT + earned)))
            budget = min(self._credit, room) if self._credit >= LEAST_CREDIT else 0
        chunks = []
        for reading in sorted(
            self.readings.values(), key=lambda each: each.computed and len(each.tokens) - each.computed
        ):
            if self._is_restored(reading) and budget >= 1 and (chunk := self._chunk(reading, int(budget), rows)):
                chunks.append(chunk)
                cost = len(chunk.segment.tokens) + chunk.segment.start / HISTORY_PER_TOKEN
                budget -= cost
                self._credit -= cost if rows else 0
        return chunks

    def finish(self, chunk: Chunk, logits: Sequence[Row] | None) -> None:
        """`logits` are None if the step failed."""
        reading, session = chunk.reading, chunk.reading.claim.session
        reading.computed = chunk.lease.reused if logits is None else chunk.segment.end
        self._cache.release(chunk.lease, reading.tokens[: reading.computed])
        if logits is None or reading.computed == len(reading.tokens):
            del self.readings[session]
        if logits:
            self._answers[session] = (reading.tokens, logits[0].copy())
            if len(self._answers) > MOST_ANSWERS:
                del self._answers[next(iter(self._answers))]

    def _wanted(self, reading: Reading) -> tuple[list[int], Claim]:
        """The cache never reuses a last token, so one is added where no logits are needed."""
        salt = reading.claim.salt and reading.claim.salt + bytes([self._runner.regime(len(reading.tokens))])
        return reading.tokens + [0] * (not reading.is_whole), replace(reading.claim, salt=salt)

    def _is_restored(self, reading: Reading) -> bool:
        if reading.lookups is None:
            lookup = self._cache.look_for(*self._wanted(reading))
            reading.lookups = [lookup] if lookup else []
            self._watch(reading.lookups)
        if not all(map(Future.done, reading.lookups)):
            return False
        if reading.restoring is None:
            self._watch(restoring := self._cache.restore(*self._wanted(reading)))
            reading.restoring = restoring
        if reading.restoring and all(load.done() for load in reading.restoring):
            self._cache.tend()  # they may have finished since it was last tended, and would still hold their pages
            reading.restoring = []
        return not reading.restoring

    def _chunk(self, reading: Reading, most: int, rows: int) -> Chunk | None:
        tokens, lease = reading.tokens, self._cache.acquire(*self._wanted(reading))
        # If what it had read is gone, memory is too short for it.
        if lease is None or not reading.computed <= lease.reused < len(tokens):
            if lease:
                self._cache.release(lease, tokens[: lease.reused])
            del self.readings[reading.claim.session]
            return None
        own, stand_ins = tokens[lease.reused : lease.reused + most], reading.stand_ins
        # Encoding an image is beyond any budget. It is begun only for someone who is typing, while no turn runs.
        is_typed = reading.claim.purpose == "unsent"
        if stand_ins and not (own := own[: stand_ins.ready(own, self._watch if is_typed and not rows else None)]):
            self._cache.release(lease, tokens[: lease.reused])
            if stand_ins.failure or not is_typed:
                del self.readings[reading.claim.session]
            return None
        logits = int(reading.is_whole and lease.reused + len(own) == len(tokens))
        own, embeddings = stand_ins.resolve(own) if stand_ins else (own, {})
        regime = self._runner.regime(len(tokens))
        return Chunk(reading, lease, Segment(own, lease.reused, lease.pages, logits, regime, embeddings=embeddings))
