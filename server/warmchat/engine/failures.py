"""Recovers from errors, failing as few sequences as possible."""

import logging
from collections.abc import Callable

from warmchat.cache.interface import Cache
from warmchat.engine.prefetch import Prefetcher
from warmchat.engine.scheduler import Scheduler
from warmchat.engine.sequence import Sequence, Status
from warmchat.engine.step import Step
from warmchat.engine.stopping import Reason
from warmchat.runners.interface import DeviceLost, OutOfMemory
from warmchat.sampling.sampler import NoChoice

log = logging.getLogger(__name__)


class FailureHandler:
    def __init__(
        self,
        cache: Cache,
        scheduler: Scheduler,
        prefetcher: Prefetcher,
        finish: Callable[[Sequence, Reason, str], None],
    ) -> None:
        """`finish` ends a sequence, with a message for its client."""
        self._cache, self._scheduler, self._prefetcher, self._finish = cache, scheduler, prefetcher, finish
        self.device_lost = False

    def step_failed(self, step: Step, error: Exception) -> None:
        """If memory ran out, retry with smaller steps. Otherwise fail the step's sequences.

        No sequence's `computed` has moved, so KV that the step left half-written is never reused.
        """
        running = [sequence for sequence, _ in step.plan if sequence.status is Status.RUNNING]
        batch_tokens = sum(len(segment.tokens) for segment in step.segments)
        for chunk in step.chunks:
            self._prefetcher.finish(chunk, None)
        if isinstance(error, OutOfMemory) and (self._cache.free_idle() or self._can_shrink(running, batch_tokens)):
            log.warning("A step of %d tokens ran out of memory, so steps are smaller for a while", batch_tokens)
            self._scheduler.retry_smaller(batch_tokens, running)
            return
        if isinstance(error, DeviceLost):
            self.device_lost = True
        log.error("A forward pass failed", exc_info=error)
        for sequence in running:
            self._finish(sequence, "error", f"the model's forward pass raised {type(error).__name__}")

    def sampling_failed(self, sequence: Sequence, error: Exception) -> None:
        if isinstance(error, NoChoice):
            self._finish(sequence, "error", str(error))
        else:
            log.error("Choosing a token failed", exc_info=error)
            self._finish(sequence, "error", f"choosing a token raised {type(error).__name__}")

    def encoding_failed(self, sequence: Sequence, error: BaseException) -> None:
        log.error("Encoding an image failed", exc_info=error)
        self._finish(sequence, "error", f"encoding an image raised {type(error).__name__}")

    def cache_failed(self, error: Exception) -> None:
        """Copying or cutting KV runs on the device and can fail part-way, so no KV can be trusted afterwards."""
        log.error("The KV cache failed, and is emptied", exc_info=error)
        self._prefetcher.prefetches.clear()
        for sequence in self._scheduler.clear():
            self._finish(sequence, "error", f"the KV cache raised {type(error).__name__}")

    def _can_shrink(self, running: list[Sequence], batch_tokens: int) -> bool:
        is_one_search = len(running) == 1 and running[0].beam_count == batch_tokens  # its beams must run together
        return self._scheduler.token_budget > 1 and not is_one_search
