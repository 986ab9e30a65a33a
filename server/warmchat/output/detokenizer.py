"""Turns a reply's tokens into deltas, each character once, at a cost that does not grow with the reply."""

import codecs
from collections.abc import Collection, Sequence

from warmchat.output.parsers.interface import Delta, OpenReasoning, Parser
from warmchat.output.stops import StopFilter
from warmchat.output.vocabulary import Vocabulary
from warmchat.protocol.messages import Call


class Detokenizer:
    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str] = (),
        end_tokens: Collection[int] = (),
        *,
        after: int | None = None,
        skip_space: bool = False,
        parser: Parser | None = None,
        min_tokens: int = 0,
        one_call: bool = False,
    ) -> None:
        """`after` is the token that the reply continues from. `skip_space` drops one space at the very start."""
        self._vocabulary, self._end_tokens, self._parser = vocabulary, end_tokens, parser
        self._previous = None if after is None or vocabulary.is_silent(after) else after
        self._skip_space, self._one_call = skip_space, one_call
        self._tokens_until_stops = min_tokens  # stop strings are ignored until `min_tokens` is reached
        self._unfinished = b""  # the first bytes of a character
        self._stops, self._has_stops = StopFilter(stops), bool(stops)

    @property
    def calls(self) -> list[Call]:
        if not self._parser:
            return []
        return self._parser.calls[:1] if self._one_call else list(self._parser.calls)

    @property
    def stopped(self) -> bool:
        return self._stops.found is not None or (self._one_call and bool(self.calls))

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    @property
    def open_reasoning(self) -> OpenReasoning | None:
        block = self._parser.open_reasoning if self._parser else None
        return block._replace(is_at_boundary=False) if block and self._unfinished else block

    def push(self, token: int) -> Delta:
        """What this token releases, which may be nothing. Stop strings are looked for in the content only."""
        self._tokens_until_stops -= 1
        if token in self._end_tokens or not (text := self._text(token)):
            return Delta()
        delta = self._parser.push(text) if self._parser else Delta(text)
        if not self._has_stops:
            return delta
        return Delta(self._stops.push(delta.text, can_stop=self._tokens_until_stops <= 0), delta.reasoning, delta.calls)

    def finish(self, *, is_complete: bool = True) -> Delta:
        """What was held back for a stop string or a tag that never came. An unfinished character is dropped."""
        if self.stopped:
            return Delta(self._stops.flush())
        text, reasoning, calls = self._parser.finish(is_complete=is_complete) if self._parser else Delta()
        text = self._stops.push(text, can_stop=self._tokens_until_stops <= 0) + self._stops.flush()
        if self._one_call and (made := self.calls):
            calls = [piece for piece in calls if piece["id"] == made[0]["id"]]
        return Delta(text, reasoning, calls)

    def _text(self, token: int) -> str:
        if self._vocabulary.is_silent(token):
            name = self._vocabulary.label(token)
            return name if self._parser and name in self._parser.special_tokens else ""
        data = self._unfinished + self._vocabulary.bytes_after(self._previous, token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._previous, self._unfinished = token, data[used:]
        if self._skip_space and text:
            text, self._skip_space = text.removeprefix(" "), False
        return text
