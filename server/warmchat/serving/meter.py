"""Counts one reply in the metrics."""

import time

from warmchat.engine.sequence import Counts
from warmchat.metrics import Metrics


class Meter:
    """Make it as the reply starts, and use it on the event loop."""

    def __init__(self, metrics: Metrics, prompt_tokens: int, *, is_reply: bool, is_carried_on: bool) -> None:
        self._metrics, self._prompt_tokens = metrics, prompt_tokens
        self._is_reply, self._is_carried_on = is_reply, is_carried_on
        self._last, self._has_spoken = time.monotonic(), False

    def count_token(self, chosen_at: float) -> None:
        metrics = self._metrics
        if self._has_spoken:
            metrics.inter_token.observe(chosen_at - self._last)
        elif not self._is_carried_on:
            metrics.first_token.observe(chosen_at - self._last)
        self._last, self._has_spoken = chosen_at, True
        metrics.generated.inc()

    def count_end(self, reason: str, counts: Counts) -> None:
        metrics = self._metrics
        if self._has_spoken or reason == "stop":  # or else the prompt was never read to its end
            metrics.reused.inc(counts.cached or 0)
            metrics.computed.inc(self._prompt_tokens - (counts.cached or 0))
        metrics.proposed.inc(counts.proposed)
        metrics.accepted.inc(counts.accepted)
        if self._is_reply:
            metrics.turns.labels(reason).inc()
