"""Bounds the time of a step, as a cancel or a shutdown has to wait for its end."""

MIN_TOKENS, FIRST_TOKENS = 16, 64


class StepPacer:
    """Learns from each step how many prompt tokens fit into `seconds`. That falls as a prompt grows."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.prefill_tokens = FIRST_TOKENS

    def record(self, tokens: int, seconds: float) -> None:
        fitting = int(tokens * self._seconds / max(seconds, 1e-6))
        if seconds > self._seconds:
            self.prefill_tokens = max(MIN_TOKENS, min(fitting, self.prefill_tokens))
        elif tokens >= MIN_TOKENS:  # fewer say little, as their time is that of reading the weights
            self.prefill_tokens = fitting
