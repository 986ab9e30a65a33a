"""Finds stop strings in streamed text, and holds back what may turn out to be one."""

from collections.abc import Sequence


class StopFilter:
    """The stop string that is completed first wins, so the result does not depend on how the text was chunked."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None

    def push(self, text: str, *, can_stop: bool = True) -> str:
        """The text that is now known to precede any stop string. Unless `can_stop`, a stop string is ordinary text."""
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found and can_stop:
            end, start = min(found)
            self.found = text[start:end]
            return text[:start]
        cut = min(partial_match_start(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def partial_match_start(text: str, stop: str) -> int:
    """The start of the longest suffix of `text` that is a proper prefix of `stop`, or `len(text)` if there is none."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
