"""Limits the frames that a WebSocket may send in a second."""

import time

SMALL_FRAME = 64 << 10  # bytes; also the most that is decoded before a socket has shown its token


class RateLimit:
    """A token bucket that holds one second's frames. A large frame counts as several, and may overdraw it."""

    def __init__(self, rate: int) -> None:
        self._rate, self._balance, self._refilled_at = rate, float(rate), time.monotonic()

    def penalty(self, size: int) -> float:
        """0 if the frame is allowed, or else the seconds to wait before reading another."""
        self._refill()
        if self._balance < 1:
            return _cost(size) / self._rate / 2
        self._balance -= _cost(size)
        return 0

    def delay(self, size: int) -> float:
        """For a socket that refuses no frame: the seconds to wait before handling this one."""
        self._refill()
        seconds = max(0.0, 1 - self._balance) / self._rate
        self._balance -= _cost(size)
        return seconds

    def _refill(self) -> None:
        now = time.monotonic()
        self._balance, self._refilled_at = min(self._rate, self._balance + (now - self._refilled_at) * self._rate), now


def _cost(size: int) -> int:
    return 1 + size // SMALL_FRAME
