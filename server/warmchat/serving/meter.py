"""Records one reply in the Prometheus metrics."""

import time
from collections.abc import Sequence

from warmchat.metrics import ModelMetrics
from warmchat.serving.updates import ReplyEnd


class ReplyMeter:
    """Create it when the reply starts, since latencies count from then, and use it on the event loop."""

    def __init__(self, metrics: ModelMetrics, *, is_prompt_only: bool, is_resumed: bool) -> None:
        self._metrics = metrics
        self._is_prompt_only = is_prompt_only
        self._is_resumed = is_resumed
        self._previous_at = time.monotonic()
        self._has_generated = False

    def record_tokens(self, sampled_at: Sequence[float]) -> None:
        """Tokens count as they come, so that rates are current and a resumed reply's tokens never count twice."""
        for moment in sampled_at:
            if self._has_generated:
                self._metrics.inter_token.observe(moment - self._previous_at)
            elif not self._is_resumed:
                self._metrics.first_token.observe(moment - self._previous_at)
            self._previous_at, self._has_generated = moment, True
        self._metrics.generated.inc(len(sampled_at))

    def record_end(self, end: ReplyEnd) -> None:
        metrics, usage = self._metrics, end.usage
        finished_prefill = self._has_generated or end.finish_reason == "stop"
        if finished_prefill:
            metrics.reused.inc(usage.cached_tokens)
            metrics.computed.inc(usage.computed_tokens)
        metrics.proposed.inc(usage.proposed_tokens)
        metrics.accepted.inc(usage.accepted_tokens)
        if not self._is_prompt_only:
            metrics.turns.labels(end.finish_reason).inc()
