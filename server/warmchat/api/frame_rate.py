"""Limits the frames that a WebSocket may send in a second."""

import time

SMALL_FRAME = 64 << 10  # bytes; also the most that is decoded before a socket has shown its token


class RateLimit:
    """A token bucket that holds one second's frames. A large frame counts as several, and may overdraw it."""

    def __init__(self, rate: int) -> None:
        self._rate, self._balance, self._refilled_at = rate, float(rate), time.monotonic()

    def penalty(self, size: int) -> float:
        """0 if the frame is allowed, or else the seconds to wait before reading another."""
        now, cost = time.monotonic(), 1 + size // SMALL_FRAME
        self._balance, self._refilled_at = min(self._rate, self._balance + (now - self._refilled_at) * self._rate), now
        if self._balance < 1:
            return cost / self._rate / 2
        self._balance -= cost
        return 0
