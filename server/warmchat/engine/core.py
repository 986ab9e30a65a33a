"""One engine step: schedule a batch, run it, and apply its results."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from warmchat.cache.interface import Cache
from warmchat.cache.types import TierUse
from warmchat.engine.advance import advance, emit, emit_agreed
from warmchat.engine.costs import TokenCost
from warmchat.engine.failures import FailureHandler
from warmchat.engine.pacing import StepPacer
from warmchat.engine.placeholders import WakeWhenDone
from warmchat.engine.prefetch import Prefetch, PrefetchChunk, Prefetcher
from warmchat.engine.scheduler import Plan, Scheduler, token_count
from warmchat.engine.sequence import Sequence, Status
from warmchat.engine.speculative.speculator import Proposer, Speculator
from warmchat.engine.step import Step, StepResult, SubmittedStep, build_step, submit, submit_overlapped
from warmchat.engine.stopping import Reason
from warmchat.runners.interface import Accelerated, Runner

MAX_OVERLAPPED_STEPS = 7  # consecutively; they skip scheduling, so they get no draft tokens


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    tiers: tuple[TierUse, ...] = ()
    state_tiers: tuple[TierUse, ...] = ()  # in bytes, but for the hits
    foreground: bool = False  # whether there is work that a background request would give way to


class EngineCore:
    """It has no thread of its own, and only one thread may drive it."""

    def __init__(
        self,
        runner: Runner,
        cache: Cache,
        proposers: list[Proposer],
        token_cost: TokenCost,
        wake_when_done: WakeWhenDone,
        is_inbox_empty: Callable[[], bool],
        max_running: int,
        step_seconds: float | None,
    ) -> None:
        self._pacer = StepPacer(step_seconds) if step_seconds else None
        self._runner, self._cache, self._is_inbox_empty = runner, cache, is_inbox_empty
        self.scheduler = Scheduler(
            cache, runner.step_tokens, runner.shared_step_tokens, runner.rope_variant, wake_when_done, max_running
        )
        self.prefetcher = Prefetcher(runner, cache, token_cost, wake_when_done)
        self.speculator = Speculator(proposers, token_cost, runner)
        self.failures = FailureHandler(cache, self.scheduler, self.prefetcher, self._finish)
        self._in_flight: SubmittedStep | None = None  # an overlapped step, which the device is working on
        self._emitted_prefetched_token = False
        self.update_load()

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.sequences or self.prefetcher.prefetches or self.speculator.is_reading_ahead)

    @property
    def has_replies(self) -> bool:
        sequences = self.scheduler.running or self.scheduler.sequences  # the two kinds are never here together
        return bool(sequences) and not sequences[0].request.is_background

    @property
    def has_step_in_flight(self) -> bool:
        """If so, nothing may take or free pages until `step` has collected it."""
        return self._in_flight is not None

    def add(self, sequence: Sequence, disk_lookup: Future[None] | None) -> None:
        """Queue a sequence. If its whole prompt was prefetched, emit its first token with no forward pass."""
        must_give_way = self._has_foreground_work()
        if not sequence.request.is_background:
            self._cancel_background()
        self.scheduler.add(sequence, disk_lookup)
        if sequence.request.is_background:
            if must_give_way:
                self._finish(sequence, "cancelled")
            return
        criterion = sequence.request.criterion
        logits = self.prefetcher.take_logits(sequence.request.session, sequence.tokens)
        if logits is None or sequence.scoring or sequence.search or criterion.interrupted or not criterion.max_tokens:
            return
        sequence.counts.cached = sequence.prompt_length
        self._emitted_prefetched_token = True
        self._update(sequence, lambda: emit(sequence, sequence.sample(logits)))

    def prefetch(self, prefetch: Prefetch) -> None:
        requests = (sequence.request for sequence in self.scheduler.sequences)
        if all(request.session != prefetch.cache_key.session or request.is_background for request in requests):
            self.prefetcher.add(prefetch)
            if not prefetch.is_spare:
                self._cancel_background()

    def set_attached(self, session: str, attached: bool) -> None:
        if not attached:
            self.prefetcher.drop(session)
            for sequence in self.scheduler.sequences:
                if sequence.request.is_unsent and sequence.request.session == session:
                    self._finish(sequence, "cancelled")
        self._cache.set_attached(session, attached)
        self.speculator.set_attached(session, attached)

    def forget(self, session: str) -> Future[None]:
        """See `Engine.forget`."""
        for sequence in self.scheduler.sequences:
            request = sequence.request
            if request.session == session:
                # One that ends here is cached first, so that the pages it has reused are known as the session's.
                if request.is_background or request.criterion.interrupted:
                    self._finish(sequence, "cancelled")
                sequence.is_kept = False
        self.prefetcher.drop(session)
        self.prefetcher.drop(session, is_spare=True)
        self.speculator.forget(session)
        return self._cache.forget(session)

    def step(self, *, shares_device: bool = False) -> bool:
        """Return whether there was any work. After an exception, the caller must call `reset`."""
        if self._in_flight:
            step = self._in_flight.step
        elif self._emitted_prefetched_token:  # return at once, so that it is delivered before any forward pass
            self._emitted_prefetched_token = False
            return True
        else:
            self._finish_interrupted()
            limits = [self._pacer.prefill_tokens] if self._pacer else []
            if shares_device:  # another model's replies wait for this step
                limits.append(self._runner.shared_step_tokens)
            if not self.has_replies:  # a request that comes now must wait for this step
                limits.append(self.prefetcher.idle_tokens)
            plan = self.scheduler.schedule(min(limits, default=None))
            self._report_queued()
            finished_any = self._finish_unschedulable()
            chunks = self._fill_spare_budget(plan)
            if not plan and not chunks:
                if self.scheduler.sequences or not self.speculator.is_reading_ahead:
                    return finished_any
                self.speculator.read_ahead()
                return True
            self.update_load()  # now, as a step of a long prefill can take seconds
            step = build_step(self._cache, plan, chunks)
        started = time.monotonic()
        if result := self._run(step):
            if self._pacer:
                self._pacer.record(token_count(step.plan), time.monotonic() - started)
            self._apply(step, result)
        return True

    def update_load(self) -> None:
        """`load` is always replaced whole, so other threads may read it."""
        scheduler, saved_states = self.scheduler, self._cache.saved_states
        states = saved_states.usage_in_bytes() if saved_states else ()
        tiers, foreground = self._cache.usage(), self._has_foreground_work()
        self.load = Load(len(scheduler.running), scheduler.waiting_or_restoring, tiers, states, foreground)

    def reset(self, error: Exception) -> None:
        """Fail every sequence and empty the cache."""
        self._in_flight = None
        self.failures.cache_failed(error)

    def release_running(self) -> None:
        """Release the running sequences' KV, so that it is saved for the server that takes their replies over."""
        for sequence in list(self.scheduler.running):
            self.scheduler.finish(sequence)

    def close(self) -> None:
        self._cache.close()
        self.speculator.close()
        self._runner.close()

    # Schedule.

    def _has_foreground_work(self) -> bool:
        return self.has_replies or self.prefetcher.has_urgent

    def _cancel_background(self) -> None:
        if not self.has_replies:
            for sequence in self.scheduler.sequences:
                self._finish(sequence, "cancelled")

    def _finish_interrupted(self) -> None:
        for sequence in self.scheduler.sequences:
            if sequence.request.criterion.interrupted:
                self._finish(sequence, "cancelled")

    def _report_queued(self) -> None:
        for sequence in self.scheduler.waiting:
            if not sequence.reported_queued:
                sequence.reported_queued = True
                sequence.request.listener.on_queued()

    def _finish_unschedulable(self) -> bool:
        """Finish the sequences that can never run again, and return whether there were any."""
        sequences = self.scheduler.take_unschedulable()
        for sequence in sequences:
            placeholders = sequence.request.placeholders
            if placeholders and placeholders.failure:
                self.failures.encoding_failed(sequence, placeholders.failure)
            elif sequence.search:  # its beams have outgrown the whole cache
                sequence.search.cut_short()
                self._update(sequence, partial(emit_agreed, sequence))
        return bool(sequences)

    def _fill_spare_budget(self, plan: Plan) -> list[PrefetchChunk]:
        """Give the rest of the token budget to draft tokens, and then to prefetches if no request is waiting."""
        if any(sequence.run_alone for sequence, _ in plan):
            return []
        scheduler = self.scheduler
        decoding = [
            sequence for sequence, _ in plan if sequence.pending == 1 and sequence.generated and not sequence.search
        ]
        batch_tokens = token_count(plan)
        if decoding:
            # Drafts never take memory while a sequence is waiting for some.
            room = 0 if scheduler.waiting else max(0, scheduler.token_budget - batch_tokens)
            self.speculator.propose(decoding, batch_tokens, room)
            batch_tokens += scheduler.allocate_drafts(decoding)
        if not self.prefetcher.prefetches or len(decoding) < len(plan) or scheduler.waiting_or_restoring:
            return []
        return self.prefetcher.schedule(batch_tokens, scheduler.token_budget - batch_tokens)

    # Run.

    def _run(self, step: Step) -> StepResult | None:
        """Submit the step unless it is in flight already, and wait for it. Return None if it failed."""
        runner, submitted, following = self._runner, self._in_flight, None
        self._in_flight = None
        try:
            submitted = submitted or submit(runner, step)
            submitted.sample()
            if isinstance(runner, Accelerated) and runner.can_overlap and self._can_overlap(step):
                following = submit_overlapped(runner, self._cache, submitted)
            result = submitted.collect()
        except Exception as error:
            self.failures.step_failed(step, error)
            return None
        self._in_flight = following
        return result

    def _can_overlap(self, step: Step) -> bool:
        """Whether the next step will decode the same sequences, so that it can start before this one is collected."""
        if not step.is_plain_decode or step.overlap_depth >= MAX_OVERLAPPED_STEPS:
            return False
        if not self._is_inbox_empty() or self.prefetcher.prefetches or self.scheduler.has_more_for(step.plan):
            return False
        return all(self.scheduler.allocate_next_decode(sequence) for sequence, _ in step.plan)

    # Apply.

    def _apply(self, step: Step, result: StepResult) -> None:
        self.scheduler.record_success()
        for outcome in result.outcomes:
            if outcome.sequence.status is Status.RUNNING:  # it may have finished while an overlapped step was running
                self._update(outcome.sequence, partial(advance, outcome, self._runner))
        for chunk, logits in zip(step.chunks, result.chunk_logits, strict=True):
            self.prefetcher.finish(chunk, logits)
        for chunk, logits in zip(step.chunks, result.chunk_logits, strict=True):
            if logits and chunk.prefetch.reply and not self._has_foreground_work():
                self._begin_head_start(chunk.prefetch)

    def _begin_head_start(self, prefetch: Prefetch) -> None:
        assert prefetch.reply
        head_start = self.prefetcher.head_starts[prefetch.cache_key.session]
        request, logits = prefetch.reply(head_start), head_start.logits
        assert logits is not None
        sequence = Sequence.from_request(request, self._runner.rope_variant(len(request.prompt)))
        self.scheduler.add(sequence)
        self._update(sequence, lambda: emit(sequence, sequence.sample(logits)))

    def _update(self, sequence: Sequence, update: Callable[[], Reason | None]) -> None:
        """Call `update`, and finish the sequence if it returns a reason or raises."""
        try:
            reason = update()
        except Exception as error:
            self.failures.sampling_failed(sequence, error)
        else:
            if reason:
                self._finish(sequence, reason)

    def _finish(self, sequence: Sequence, reason: Reason, error: str | None = None) -> None:
        self.scheduler.finish(sequence)
        self.speculator.end(sequence)
        sequence.request.listener.on_end(reason, sequence.counts, error)
