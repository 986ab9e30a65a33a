"""Tokenises a prompt one stretch between control tokens at a time, and keeps people's text from becoming one."""

import itertools
import re
from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer

# Unicode noncharacters. While the template runs, they wrap the number of a control token that someone typed.
OPEN, CLOSE = "\ufdd0", "\ufdd1"
ESCAPED = re.compile(f"{OPEN}([0-9]+){CLOSE}")

Stretch = tuple[str, str, str]  # the control token before, the text, and the control token after


class TokenizerCache:
    """One session's tokenised text. It keeps what the last prompt used, so it never outgrows one prompt or two."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.current: dict[Stretch, list[int]] = {}
        self.previous: dict[Stretch, list[int]] = {}
        self.pictures: dict[tuple[str, bool], Any] = {}  # by data URL, and whether they are read small
        self.previous_images: dict[tuple[str, bool], Any] = {}
        self.message_tokens: dict[tuple[str, int], int] = {}  # filled once a conversation needs trimming
        self.last: tuple[object, Any] = (None, None)  # what the last prompt was built from, and that prompt

    def next_prompt(self) -> None:
        self.previous, self.current = self.current, {}
        self.previous_images, self.pictures = self.pictures, {}


def _any_of(words: Iterable[str]) -> re.Pattern[str]:
    return re.compile("(" + ("|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)") + ")")


class PromptTokenizer:
    def __init__(self, tokenizer: Tokenizer, template: str, unknown: str | None) -> None:
        """Control tokens are the special tokens, and the added ones that `template` writes, such as `<think>`."""
        self._tokenizer, self._unknown = tokenizer, unknown or ""
        added = tokenizer.get_added_tokens_decoder()
        special = {token.content for token in added.values() if token.special}
        self._ids = {
            token.content: number
            for number, token in added.items()
            if token.special or (token.content in template and len(token.content.strip()) > 1)
        }
        self._control_ids = frozenset(self._ids.values())
        self._escapes = [OPEN, *self._ids]
        self._numbers = {word: number for number, word in enumerate(self._escapes)}
        self._controls = _any_of(self._ids)
        self._typed = _any_of(self._escapes)
        self._generated = _any_of([OPEN, *special])
        self._newline: list[int] = self._plain("\n").ids
        self.longest_token = max(map(len, tokenizer.get_vocab()))  # in characters

    def escape(self, value: Any, *, generated: bool = False) -> Any:
        """Hide the control tokens in a value's strings. A model's own text keeps those that it can write."""
        if isinstance(value, str):
            pattern = self._generated if generated else self._typed
            return pattern.sub(lambda match: f"{OPEN}{self._numbers[match[0]]}{CLOSE}", value)
        if isinstance(value, list):
            return [self.escape(item, generated=generated) for item in value]
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item, generated=generated) for key, item in value.items()}
        return value

    def encode(self, rendered: str, tokenizer_cache: TokenizerCache) -> list[int]:
        """The ids of a template's output, which wrote its own BOS if it wants one."""
        parts = ["", *self._controls.split(rendered), ""]
        ids: list[int] = []
        for stretch in zip(parts[0::2], parts[1::2], parts[2::2], strict=False):
            known = tokenizer_cache.current.get(stretch) or tokenizer_cache.previous.get(stretch)
            known = tokenizer_cache.current[stretch] = known or self._encode_stretch(*stretch)
            ids += known
            if stretch[2]:
                ids.append(self._ids[stretch[2]])
        return ids

    def count(self, text: str) -> int:
        return len(self._plain(text))

    def text(self, text: str) -> list[int]:
        """The ids of a text that stands alone, and has no control tokens."""
        return self._encode_text("", text, "") if text else []

    def _plain(self, text: str) -> Any:
        # Unlike `encode`, this lets go of the GIL.
        return self._tokenizer.encode_batch([text], add_special_tokens=False)[0]

    def _encode_stretch(self, before: str, escaped: str, after: str) -> list[int]:
        text = ESCAPED.sub(lambda match: self._escapes[int(match[1])], escaped)
        return self._encode_text(before, text, after) if text else []

    def _encode_text(self, before: str, text: str, after: str) -> list[int]:
        """Encode `text` between its neighbours, as they decide whether its spaces are stripped or added to."""
        whole = before + text + after
        encoding = self._plain(whole)
        ids: list[int] = encoding.ids
        lead = len(self._newline) * (ids[: len(self._newline)] == self._newline) if before == "\n" else bool(before)
        end = len(ids) - bool(after)
        if self._control_ids.isdisjoint(ids[lead:end]):
            return ids[lead:end]
        # Cut each control token that the text spells in two. A newline in front stops a piece gaining a space.
        cuts = {0, len(text)}
        for token, (start, stop) in zip(ids[lead:end], encoding.offsets[lead:end], strict=True):
            spelling = whole[start:stop]
            if token in self._control_ids and (token != self._ids.get(self._unknown) or self._unknown in spelling):
                cut = stop - len(spelling.lstrip()) + 1 - len(before)
                cuts.add(max(1, min(cut, len(text) - 1)))
        if len(cuts) == 2:
            return [token for token in ids[lead:end] if len(text) > 1 or token not in self._control_ids]
        pieces = [
            self._encode_text(before if start == 0 else "\n", text[start:stop], after if stop == len(text) else "")
            for start, stop in itertools.pairwise(sorted(cuts))
        ]
        return list(itertools.chain.from_iterable(pieces))
