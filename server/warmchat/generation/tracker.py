"""Turns a reply's tokens into deltas, each character once, at a cost that does not grow with the reply."""

import codecs
from collections.abc import Collection, Sequence

from warmchat.generation.stops import StopFilter
from warmchat.generation.vocabulary import Vocabulary


class DeltaTracker:
    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str] = (),
        end_tokens: Collection[int] = (),
        *,
        after: int | None = None,
        skip_space: bool = False,
    ) -> None:
        """`after` is the token that the reply carries on from. `skip_space` drops one space at the very start."""
        self._vocabulary, self._end_tokens = vocabulary, end_tokens
        self._previous = None if after is None or vocabulary.is_silent(after) else after
        self._skip_space = skip_space
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = StopFilter(stops)

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    def push(self, token: int) -> str:
        """The text that this token releases, which may be none."""
        if token in self._end_tokens or self._vocabulary.is_silent(token):
            return ""
        text = self._characters.decode(self._vocabulary.bytes_after(self._previous, token))
        self._previous = token
        if self._skip_space and text:
            text, self._skip_space = text.removeprefix(" "), False
        return self._stops.push(text)

    def finish(self) -> str:
        """The text held back for a stop string that never came. An unfinished character is dropped."""
        return self._stops.flush()
