"""The engine: schedule, run, apply, on a thread of its own."""

import logging
import threading
import time
from collections.abc import Callable
from collections.abc import Sequence as Many
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from warmchat.cache.interface import Cache, TierUse
from warmchat.engine.advance import advance, emit, emit_agreed
from warmchat.engine.costs import TokenCost
from warmchat.engine.prefetch import Chunk, Prefetch, Prefetcher
from warmchat.engine.scheduler import Plan, Scheduler
from warmchat.engine.sequence import EngineRequest, Sequence, Status
from warmchat.engine.speculative.speculator import Proposer, Speculator
from warmchat.engine.step import Step
from warmchat.engine.stopping import Reason
from warmchat.runners.interface import DeviceLost, OutOfMemory, Runner
from warmchat.sampling.sampler import NoChoice

log = logging.getLogger(__name__)

STUCK_SECONDS = 120
FIRST_TOKEN_SECONDS = 0.003  # that a lone reply rests on a CPU, so that its first token has a core to be sent with
MOST_AHEAD = 7  # steps in a row that are submitted without a plan, and so without guesses
IDLE_SECONDS = 600  # the cache is tended at least this often


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    tiers: tuple[TierUse, ...] = ()


class Engine:
    """`start` and `step` aside, any thread may call its methods."""

    def __init__(
        self,
        runner: Runner,
        cache: Cache,
        after_step: Callable[[bool], None] = lambda idle: None,
        proposers: Many[Proposer] = (),
        token_cost: TokenCost | None = None,
    ) -> None:
        """`after_step` is told whether the engine is about to wait for work."""
        token_cost = token_cost or TokenCost()
        self.runner, self.cache = runner, cache
        self._after_step = after_step
        self._scheduler = Scheduler(
            cache, runner.step_tokens, runner.shared_step_tokens, runner.rope_variant, self._watch
        )
        self._prefetcher = Prefetcher(runner, cache, token_cost, self._watch)
        self._speculator = Speculator(proposers, token_cost, runner.rope_variant)
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._forgotten: list[tuple[str, Future[None]]] = []
        self._in_flight: Step | None = None
        self._answered = False
        self._closing = self._device_lost = False
        self._step_started: float | None = None
        self.load = self._measure_load()  # replaced whole, so other threads may read it

    @property
    def healthy(self) -> bool:
        started = self._step_started
        is_stuck = started is not None and time.monotonic() - started >= STUCK_SECONDS
        return self._thread.is_alive() and not (is_stuck or self._device_lost)

    @property
    def is_idle(self) -> bool:
        """Whether all that was asked of it is done, reading ahead included."""
        scheduler = self._scheduler
        return self._inbox.empty() and not (self._step_started or scheduler.sequences or self._prefetcher.prefetches)

    def start(self) -> None:
        self._thread.start()

    def add(self, request: EngineRequest) -> None:
        sequence = Sequence.from_request(request, self.runner.rope_variant(len(request.prompt) + len(request.replay)))
        longest = sequence.prompt_length + max(0, sequence.request.criterion.max_tokens - 1)
        if longest > self.cache.capacity:
            raise ValueError(f"a sequence of up to {longest} tokens cannot fit a cache of {self.cache.capacity}")
        # Begun here, the search runs while the engine finishes its step.
        lookup = None if sequence.scoring else self.cache.look_for(sequence.tokens, sequence.cache_key)
        self._post(lambda: self._admit(sequence, lookup))

    def prefetch(self, prefetch: Prefetch) -> None:
        """Compute KV with time that no turn needs, unless the reading's session has a turn."""
        self._post(lambda: self._read(prefetch))

    def set_attached(self, session: str, attached: bool) -> None:
        self._post(lambda: self._set_attached(session, attached))

    def forget(self, session: str) -> Future[None]:
        """Drop a session's KV. Interrupt its sequence first."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()
        self._post(lambda: self._forgotten.append((session, done)))
        return done

    def wake(self) -> None:
        self._woken.set()

    def close(self, timeout: float = 3.0) -> None:
        """Stop after this step, and write out the KV of running replies. A second call does nothing."""
        if self._closing:
            return
        self._closing = True
        self.wake()
        if self._thread.is_alive():
            self._thread.join(timeout)
        self.cache.close()
        self._speculator.close()
        self.runner.close()

    def step(self) -> bool:
        """Do one step's work, and say whether there was any."""
        try:
            worked = self._work()
        except Exception as error:
            # Copying or cutting KV runs on the device too. Nothing says how far it got, so all KV goes.
            log.exception("The KV cache failed, and is emptied")
            self._prefetcher.prefetches.clear()
            self._in_flight = None
            for sequence in self._scheduler.clear():
                self._report_end(sequence, "error", f"the KV cache raised {type(error).__name__}")
            worked = True
        self.load = self._measure_load()
        self._after_step(not worked)
        return worked

    def _measure_load(self) -> Load:
        return Load(len(self._scheduler.running), self._scheduler.held_up, self.cache.usage())

    def _post(self, order: Callable[[], object]) -> None:
        self._inbox.put(order)
        self.wake()

    def _run(self) -> None:
        while not self._closing:
            self._step_started = time.monotonic()
            self._woken.clear()
            if not self.step() and not self._closing:
                self._step_started = None
                self._woken.wait(IDLE_SECONDS)
            elif self.runner.device == "cpu" and [each.generated for each in self._scheduler.sequences] == [1]:
                time.sleep(FIRST_TOKEN_SECONDS)
        for sequence in self._scheduler.running[:]:
            self._scheduler.finish(sequence)  # its KV is then saved, for the server that carries it on

    def _work(self) -> bool:
        if self._in_flight:  # nothing may take or give up pages until it is collected
            self._extend(self._in_flight.plan, [])
            return True
        while not self._inbox.empty():
            self._inbox.get()()
        if self._answered:  # that token is delivered before any forward pass
            self._answered = False
            return True
        self._end_interrupted()
        while self._forgotten:
            self._forget(*self._forgotten.pop())
        plan = self._scheduler.plan()
        for sequence in self._scheduler.waiting:
            if not sequence.reported_queued:
                sequence.reported_queued = True
                sequence.request.listener.on_queued()
        stranded = self._end_stranded()
        chunks = self._use_spare_rows(plan)
        if plan or chunks:
            self.load = self._measure_load()  # a long prompt's step can take seconds
            self._extend(plan, chunks)
        return bool(plan or chunks or stranded)

    def _watch(self, loads: list[Future[Any]]) -> None:
        def wake_after_last(_: object) -> None:
            if all(map(Future.done, loads)):
                self.wake()

        for load in loads:
            load.add_done_callback(wake_after_last)

    def _admit(self, sequence: Sequence, lookup: Future[None] | None) -> None:
        self._scheduler.add(sequence, lookup)
        logits = self._prefetcher.take_answer(sequence.request.session, sequence.tokens)
        is_plain = sequence.request.criterion.max_tokens and not (sequence.scoring or sequence.search)
        if logits is not None and is_plain and not sequence.request.criterion.interrupted:
            sequence.counts.cached, self._answered = sequence.prompt_length, True
            self._move(sequence, lambda: emit(sequence, sequence.sample(logits)))

    def _read(self, prefetch: Prefetch) -> None:
        if all(sequence.request.session != prefetch.cache_key.session for sequence in self._scheduler.sequences):
            self._prefetcher.add(prefetch)

    def _set_attached(self, session: str, attached: bool) -> None:
        if not attached:
            self._prefetcher.drop(session)
        self.cache.set_attached(session, attached)

    def _forget(self, session: str, done: Future[None]) -> None:
        self._prefetcher.drop(session)
        self._speculator.forget(session)
        self.cache.forget(session).add_done_callback(lambda _: done.set_result(None))

    def _end_interrupted(self) -> None:
        for sequence in self._scheduler.sequences:
            if sequence.request.criterion.interrupted:
                self._end(sequence, "cancelled")

    def _end_stranded(self) -> bool:
        """End the sequences that the plan has found unable to go on, and say whether there were any."""
        stranded, self._scheduler.stranded = self._scheduler.stranded, []
        for sequence in stranded:
            if sequence.request.placeholders and (failure := sequence.request.placeholders.failure):
                log.error("Encoding an image failed", exc_info=failure)
                self._end(sequence, "error", f"encoding an image raised {type(failure).__name__}")
            elif sequence.search:
                sequence.search.cut_short()
                self._move(sequence, partial(emit_agreed, sequence))
        return bool(stranded)

    def _use_spare_rows(self, plan: Plan) -> list[Chunk]:
        """Guesses come first, and reading ahead only when no turn is waiting for anything."""
        if any(sequence.run_alone for sequence, _ in plan):
            return []
        decoding = [
            sequence for sequence, _ in plan if sequence.pending == 1 and sequence.generated and not sequence.search
        ]
        rows = sum(count for _, count in plan)
        if decoding:
            self._speculator.fill(decoding, rows, self._scheduler.step_tokens - rows)
        for sequence in decoding:
            assert sequence.allocation
            if self._scheduler.waiting or not self.cache.grow(
                sequence.allocation, len(sequence.tokens) + sequence.draft.scheduled
            ):
                sequence.draft.scheduled = 0
            rows += sequence.draft.scheduled
        is_calm = len(decoding) == len(plan) and not (self._scheduler.waiting or self._scheduler.restoring)
        return (
            self._prefetcher.plan(rows, self._scheduler.step_tokens - rows)
            if is_calm and self._prefetcher.prefetches
            else []
        )

    def _extend(self, plan: Plan, chunks: list[Chunk]) -> None:
        step, self._in_flight = self._in_flight, None
        try:
            step = step or Step(self.runner, plan, chunks)
            following = Step(self.runner, step.plan, [], after=step) if self._can_run_ahead(step) else None
            outcomes, logits = step.collect()
        except Exception as error:
            self._give_up(plan, chunks, error)
            return
        self._in_flight = following
        self._scheduler.widen()
        for outcome in outcomes:
            if outcome.sequence.status is Status.RUNNING:  # or else it ended after this step was submitted
                self._move(outcome.sequence, partial(advance, outcome))
        for chunk, rows in zip(chunks, logits, strict=True):
            self._prefetcher.finish(chunk, rows)

    def _can_run_ahead(self, step: Step) -> bool:
        """Whether the next step will be the same again, so that the device can start it while we read this one."""
        if (
            not step.can_be_followed
            or step.ahead >= MOST_AHEAD
            or not self._inbox.empty()
            or self._prefetcher.prefetches
        ):
            return False
        return len(step.plan) == len(self._scheduler.sequences) and all(
            sequence.status is Status.RUNNING
            and sequence.allocation
            and not (sequence.request.criterion.interrupted or sequence.run_alone)
            and sequence.generated + 2 <= sequence.request.criterion.max_tokens
            and sequence.request.listener.has_room()
            and self.runner.rope_variant(len(sequence.tokens) + 1) == sequence.rope_variant
            and self.cache.grow(sequence.allocation, len(sequence.tokens) + 1)
            for sequence, _ in step.plan
        )

    def _give_up(self, plan: Plan, chunks: list[Chunk], error: Exception) -> None:
        """`computed` has not moved, so nothing half-written is ever reused."""
        running = [sequence for sequence, _ in plan if sequence.status is Status.RUNNING]
        rows = sum(count + sequence.draft.scheduled for sequence, count in plan) + sum(
            len(each.segment.tokens) for each in chunks
        )
        for chunk in chunks:
            self._prefetcher.finish(chunk, None)
        is_least = self._scheduler.step_tokens == 1 or (len(running) == 1 and running[0].beam_count == rows)
        if isinstance(error, OutOfMemory) and (self.cache.free_idle() or not is_least):
            log.warning("A step of %d tokens ran out of memory, so steps are smaller for a while", rows)
            self._scheduler.narrow(rows, running)
            return
        self._device_lost |= isinstance(error, DeviceLost)
        log.error("A forward pass failed", exc_info=error)
        for sequence in running:
            self._end(sequence, "error", f"the model's forward pass raised {type(error).__name__}")

    def _move(self, sequence: Sequence, move: Callable[[], Reason | None]) -> None:
        try:
            reason = move()
        except NoChoice as error:
            self._end(sequence, "error", str(error))
        except Exception as error:
            log.exception("Choosing a token failed")
            self._end(sequence, "error", f"choosing a token raised {type(error).__name__}")
        else:
            if reason:
                self._end(sequence, reason)

    def _end(self, sequence: Sequence, reason: Reason, error: str | None = None) -> None:
        self._scheduler.finish(sequence)
        self._report_end(sequence, reason, error)

    def _report_end(self, sequence: Sequence, reason: Reason, error: str | None) -> None:
        self._speculator.end(sequence)
        sequence.request.listener.on_end(reason, sequence.counts, error)
