"""Limits the frames that a WebSocket may send in a second."""

import time

SMALL_FRAME = 64 << 10  # bytes; also the most that is decoded before a socket has shown its token


class RateLimit:
    """A bucket that holds one second's frames. A large frame counts as several, and may overdraw it."""

    def __init__(self, rate: int) -> None:
        self._rate, self._left, self._filled = rate, float(rate), time.monotonic()

    def penalty(self, size: int) -> float:
        """0 if the frame is allowed, or else the seconds to wait before reading another."""
        now, cost = time.monotonic(), 1 + size // SMALL_FRAME
        self._left, self._filled = min(self._rate, self._left + (now - self._filled) * self._rate), now
        if self._left < 1:
            return cost / self._rate / 2
        self._left -= cost
        return 0
