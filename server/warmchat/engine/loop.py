"""The engine's thread, its inbox of commands from other threads, and its health."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from warmchat.cache.futures import all_done
from warmchat.cache.interface import Cache
from warmchat.cache.types import CacheKey
from warmchat.engine.core import EngineCore, Load
from warmchat.engine.costs import TokenCost
from warmchat.engine.device_lock import DeviceLock
from warmchat.engine.head_start import HeadStart
from warmchat.engine.prefetch import BUSY_SHARE, Prefetch
from warmchat.engine.scheduler import DEFAULT_MAX_RUNNING
from warmchat.engine.sequence import EngineRequest, Sequence
from warmchat.engine.speculative.speculator import Proposer
from warmchat.engine.speculative.translation import Translation
from warmchat.runners.interface import Runner

log = logging.getLogger(__name__)

STUCK_SECONDS = 120  # a step that takes longer makes the engine unhealthy
FIRST_TOKEN_PAUSE_SECONDS = 0.003  # a CPU step takes every core, so pause while a lone reply's first token is sent
MAX_PREFETCH_PAUSE_SECONDS = 5.0  # between prefetch steps, while another model has replies
MAX_IDLE_SECONDS = 600  # an idle engine still steps this often, so that cached pages expire


class Engine:
    """Runs an `EngineCore` on its own thread. Any thread may call any method but `start` and `step`."""

    def __init__(
        self,
        runner: Runner,
        cache: Cache,
        after_step: Callable[[bool], object] = lambda idle: None,
        proposers: Iterable[Proposer] = (),
        token_cost: TokenCost | None = None,
        max_running: int = DEFAULT_MAX_RUNNING,
        step_seconds: float | None = None,
        device: DeviceLock | None = None,
    ) -> None:
        """`after_step` is told whether the engine is about to wait for work. Prefills are cut to `step_seconds`."""
        self.runner, self.cache = runner, cache
        self._after_step, self._device = after_step, device or DeviceLock()
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._core = EngineCore(
            runner,
            cache,
            list(proposers),
            token_cost or TokenCost(),
            self._wake_when_done,
            self._inbox.empty,
            max_running,
            step_seconds,
        )
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._closing = self._is_closed = False
        self._forgetting: dict[Future[None], str] = {}  # each call of `forget` that is not done, with its session
        self._step_started: float | None = None  # None while the thread waits for work or for the device
        self._is_stepping = False

    @property
    def load(self) -> Load:
        return self._core.load

    @property
    def healthy(self) -> bool:
        started = self._step_started
        is_stuck = started is not None and time.monotonic() - started >= STUCK_SECONDS
        return self._thread.is_alive() and not is_stuck and not self._core.failures.device_lost

    @property
    def is_idle(self) -> bool:
        """Whether all work is done, prefetches included."""
        return self._inbox.empty() and not self._is_stepping and not self._core.has_work

    def start(self) -> None:
        self._thread.start()

    def add(self, request: EngineRequest) -> None:
        max_length = len(request.prompt) + max(0, request.criterion.max_tokens - 1)  # the last token needs no KV
        if max_length > self.cache.capacity:
            raise ValueError(f"a sequence of up to {max_length} tokens cannot fit a cache of {self.cache.capacity}")
        sequence = Sequence.from_request(request, self.runner.rope_variant(len(request.prompt) + len(request.replay)))
        # Started on the caller's thread, so that the disk is searched while the engine finishes its step.
        disk_lookup = None if sequence.scoring else self.cache.find_on_disk(sequence.tokens, sequence.cache_key)
        self._post(partial(self._core.add, sequence, disk_lookup))

    def prefetch(self, prefetch: Prefetch) -> None:
        """Compute KV in time that no request needs. It is ignored if its session has a sequence in the engine."""
        self._post(partial(self._core.prefetch, prefetch))

    def head_start(self, session: str) -> HeadStart | None:
        """What has been computed for the session's last whole prefetch, if that is still kept."""
        return self._core.prefetcher.head_starts.get(session)

    def prefetch_draft(self, translation: Translation, cache_key: CacheKey) -> None:
        """Have the draft model read a prompt, once the engine has nothing else to do."""
        self._post(partial(self._core.speculator.prefetch, translation, cache_key))

    def add_proposer(self, proposer: Proposer) -> None:
        """The engine closes it, unless the engine has begun to close already."""
        self._post(partial(self._core.speculator.add, proposer))

    def set_attached(self, session: str, attached: bool) -> None:
        """Say whether a client is connected to the session. If so, its KV is evicted last."""
        self._post(partial(self._core.set_attached, session, attached))

    def forget(self, session: str) -> Future[None]:
        """Drop a session's KV and tokens from every tier and table. The future is done once they are gone.

        The caller must first interrupt each sequence whose prompt has text that should go. Any other sequence of the
        session runs on, but its KV is not cached. If the engine is closing, the future is done once it has closed.
        """
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()  # so that a caller who stops waiting cannot cancel it
        self._forgetting[done] = session
        done.add_done_callback(self._forgetting.pop)
        self._post(partial(self._forget, session, done))
        if self._is_closed:
            _resolve(done)
        return done

    def wake(self) -> None:
        self._woken.set()

    def close(self, timeout: float = 8.0) -> None:
        """Stop after this step, and write out the KV of running replies. A second call does nothing."""
        if self._closing:
            return
        self._closing = True
        self.wake()
        if self._thread.is_alive():
            self._thread.join(timeout)
        if self._thread.is_alive():
            log.warning("The KV of running replies is not saved, as the model's step has not ended")
            return
        for session in self._forgetting.copy().values():  # or closing would write their pages out
            self._core.forget(session)
        self._core.close()
        self._is_closed = True
        for done in self._forgetting.copy():
            _resolve(done)

    def step(self) -> bool:
        """Run the waiting commands and one step. Return whether there was any work."""
        core = self._core
        try:
            # Commands may take or free pages, so they wait while a step is in flight.
            while not core.has_step_in_flight and not self._inbox.empty():
                command = self._inbox.get()
                command()
            # A CPU step needs every core, and would wait for the one that encrypts and writes pages.
            self.cache.set_writes_postponed(self.runner.device == "cpu" and core.has_replies)
            worked = core.step(shares_device=self._device.has_other_replies(self))
        except Exception as error:
            core.reset(error)
            worked = True
        core.update_load()
        self._after_step(not worked)
        return worked

    def _run(self) -> None:
        while not self._closing:
            self._is_stepping = True
            with self._device.turn():
                started = self._step_started = time.monotonic()
                self._woken.clear()
                worked = self.step()
                self._step_started = None
            is_replying = worked and self._core.has_replies
            self._device.set_replying(self, is_replying)
            if not worked and not self._closing:
                self._is_stepping = False
                self._woken.wait(MAX_IDLE_SECONDS)
            elif not is_replying and self._device.has_other_replies(self):  # it has only idle work
                self._woken.wait(min((time.monotonic() - started) / BUSY_SHARE, MAX_PREFETCH_PAUSE_SECONDS))
            elif self.runner.device == "cpu" and self._is_lone_first_token():
                time.sleep(FIRST_TOKEN_PAUSE_SECONDS)
        self._device.set_replying(self, False)
        self._core.release_running()

    def _is_lone_first_token(self) -> bool:
        sequences = self._core.scheduler.sequences
        return len(sequences) == 1 and sequences[0].generated == 1 and self._core.has_replies

    def _forget(self, session: str, done: Future[None]) -> None:
        try:
            self._core.forget(session).add_done_callback(lambda _: _resolve(done))
        except Exception as error:
            done.set_exception(error)
            raise

    def _post(self, command: Callable[[], object]) -> None:
        self._inbox.put(command)
        self.wake()

    def _wake_when_done(self, futures: list[Future[Any]]) -> None:
        if futures:
            all_done(futures).add_done_callback(lambda _: self.wake())


def _resolve(done: Future[None]) -> None:
    with suppress(InvalidStateError):  # the cache's threads and `close` may both get here
        done.set_result(None)
