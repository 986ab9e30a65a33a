"""The engine: schedule, run, apply, on a thread of its own."""

import logging
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from warmchat.cache.interface import Cache
from warmchat.engine.sampling import Row, choose
from warmchat.engine.scheduler import Plan, Scheduler
from warmchat.engine.sequence import Sequence
from warmchat.engine.stopping import Reason
from warmchat.runners.interface import Runner, Segment

log = logging.getLogger(__name__)

STUCK_SECONDS = 120


def _segment(sequence: Sequence, count: int) -> Segment:
    assert sequence.lease
    tokens = sequence.tokens[sequence.computed : sequence.computed + count]
    logits = int(count == sequence.pending)
    return Segment(tokens, sequence.computed, sequence.lease.pages, logits, sequence.regime, sequence.prompt_length)


class Engine:
    """`add`, `forget`, `wake` and `close` may be called from any thread."""

    def __init__(self, runner: Runner, cache: Cache, after_step: Callable[[bool], None] = lambda idle: None) -> None:
        """`after_step` is told whether the engine is about to wait for work."""
        self.runner, self.cache = runner, cache
        self._after_step = after_step
        self._scheduler = Scheduler(cache, runner.step_tokens, runner.shared_step_tokens, runner.regime)
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._forgotten: list[str] = []
        self._closing = False
        self._step_started: float | None = None

    @property
    def healthy(self) -> bool:
        started = self._step_started
        return self._thread.is_alive() and (started is None or time.monotonic() - started < STUCK_SECONDS)

    def start(self) -> None:
        self._thread.start()

    def add(self, sequence: Sequence) -> None:
        longest = sequence.prompt_length + sequence.criterion.max_tokens - 1
        if longest > self.cache.capacity:
            raise ValueError(f"a sequence of up to {longest} tokens cannot fit a cache of {self.cache.capacity}")
        self._inbox.put(lambda: self._scheduler.add(sequence))

    def forget(self, session: str) -> None:
        """Drop a session's KV. Interrupt its sequence first."""

        self._inbox.put(lambda: self._forgotten.append(session))

    def wake(self) -> None:
        self._inbox.put(lambda: None)

    def close(self, timeout: float = 3.0) -> None:
        self._closing = True
        self.wake()
        if self._thread.is_alive():
            self._thread.join(timeout)
        self.runner.close()

    def step(self) -> bool:
        """Do one step's work, and say whether there was any."""
        try:
            worked = self._work()
        except Exception as error:
            # Copying or cutting KV runs on the device too. Nothing says how far it got, so all KV goes.
            log.exception("The KV cache failed, and is emptied")
            for sequence in self._scheduler.clear():
                sequence.listener.on_end("error", sequence.cached or 0, f"the KV cache raised {type(error).__name__}")
            worked = True
        self._after_step(not worked)
        return worked

    def _work(self) -> bool:
        while not self._inbox.empty():
            self._inbox.get()()
        self._end_interrupted()
        while self._forgotten:
            self.cache.forget(self._forgotten.pop())
        plan = self._scheduler.plan()
        for sequence in self._scheduler.waiting:
            if not sequence.queued:
                sequence.queued = True
                sequence.listener.on_queued()
        if plan:
            self._extend(plan)
        return bool(plan)

    def _run(self) -> None:
        while not self._closing:
            self._step_started = time.monotonic()
            if not self.step() and not self._closing:
                self._step_started = None
                self._inbox.get()()

    def _end_interrupted(self) -> None:
        for sequence in (*self._scheduler.running, *self._scheduler.waiting):
            if sequence.criterion.interrupted:
                self._end(sequence, "cancelled")

    def _extend(self, plan: Plan) -> None:
        try:
            rows = iter(self.runner.submit([_segment(sequence, count) for sequence, count in plan]).collect())
        except Exception as error:
            # `computed` has not moved, so nothing half-written is ever reused.
            log.exception("A forward pass failed")
            for sequence, _ in plan:
                self._end(sequence, "error", f"the model's forward pass raised {type(error).__name__}")
            return
        for sequence, count in plan:
            sequence.computed += count
            if sequence.pending:
                sequence.listener.on_reading(sequence.computed, len(sequence.tokens))
            else:
                self._emit(sequence, next(rows))

    def _emit(self, sequence: Sequence, logits: Row) -> None:
        try:
            choice = choose(logits, sequence.sampling, sequence.generated)
            stopped = sequence.listener.on_token(choice)
        except Exception as error:
            log.exception("Choosing a token failed")
            self._end(sequence, "error", f"choosing a token raised {type(error).__name__}")
            return
        sequence.tokens.append(choice.token)
        sequence.alone = False
        if reason := "stop" if stopped else sequence.criterion.after(choice.token, sequence.generated):
            self._end(sequence, reason)

    def _end(self, sequence: Sequence, reason: Reason, error: str | None = None) -> None:
        self._scheduler.remove(sequence)
        sequence.listener.on_end(reason, sequence.cached or 0, error)
