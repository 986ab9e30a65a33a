"""Tokenises a prompt span by span between its control tokens. A control token in a message stays plain text."""

import itertools
import re
from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer

# Unicode noncharacters. While the template renders, a control token in a message is replaced by its number between
# these two.
OPEN, CLOSE = "\ufdd0", "\ufdd1"
ESCAPED = re.compile(f"{OPEN}([0-9]+){CLOSE}")

Span = tuple[str, str, str]  # the control token before, the text, and the control token after


class TokenizerCache:
    """One conversation's tokenised spans and opened images. It keeps only what the last two prompts used."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.current: dict[Span, list[int]] = {}
        self.previous: dict[Span, list[int]] = {}
        self.images: dict[tuple[str, bool], Any] = {}  # by data URL and low detail
        self.previous_images: dict[tuple[str, bool], Any] = {}
        self.message_tokens: dict[tuple[str, int], int] = {}  # filled once a conversation needs trimming
        self.forget_last_prompt()

    def forget_last_prompt(self) -> None:
        self.last_prompt: tuple[object, list[Any], Any] = (None, [], None)  # its settings, its path and itself

    def next_prompt(self) -> None:
        self.previous, self.current = self.current, {}
        self.previous_images, self.images = self.images, {}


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
        self._client_controls = _any_of(self._escapes)
        self._generated_controls = _any_of([OPEN, *special])
        self._newline: list[int] = self._tokenize("\n").ids
        self.longest_token = max(map(len, tokenizer.get_vocab()))  # in characters

    def escape(self, value: Any, *, generated: bool = False) -> Any:
        """Escape the control tokens in a value's strings.

        Text that the model `generated` keeps those that are not special.
        """
        if isinstance(value, str):
            pattern = self._generated_controls if generated else self._client_controls
            return pattern.sub(self._escaped, value)
        if isinstance(value, list):
            return [self.escape(item, generated=generated) for item in value]
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item, generated=generated) for key, item in value.items()}
        return value

    def encode(self, rendered: str, tokenizer_cache: TokenizerCache) -> list[int]:
        """Tokenise a template's output. No BOS is added, since the template writes its own."""
        parts = ["", *self._controls.split(rendered), ""]
        current, previous = tokenizer_cache.current, tokenizer_cache.previous
        ids: list[int] = []
        for span in zip(parts[0::2], parts[1::2], parts[2::2], strict=False):
            span_ids = current[span] = previous.get(span) or current.get(span) or self._encode_span(*span)
            ids += span_ids
        return ids

    def encode_raw(self, text: str) -> list[int]:
        ids: list[int] = self._tokenize(text).ids
        return ids

    def count(self, text: str) -> int:
        return len(self._tokenize(text))

    def encode_plain(self, text: str) -> list[int]:
        """Tokenise a text by itself, treating any control tokens in it as plain text."""
        return self._encode_text("", text, "") if text else []

    def _tokenize(self, text: str) -> Any:
        # Unlike `encode`, `encode_batch` releases the GIL.
        return self._tokenizer.encode_batch([text], add_special_tokens=False)[0]

    def _escaped(self, control: re.Match[str]) -> str:
        return f"{OPEN}{self._numbers[control[0]]}{CLOSE}"

    def _encode_span(self, before: str, escaped: str, after: str) -> list[int]:
        """The tokens of the text, and the control token after it."""
        text = ESCAPED.sub(lambda match: self._escapes[int(match[1])], escaped)
        ids = self._encode_text(before, text, after) if text else []
        return [*ids, self._ids[after]] if after else ids

    def _encode_text(self, before: str, text: str, after: str) -> list[int]:
        """Encode `text` between its neighbours, as they decide whether its spaces are stripped or added to."""
        whole = before + text + after
        encoding = self._tokenize(whole)
        ids: list[int] = encoding.ids
        lead = self._lead_length(before, ids)
        end = len(ids) - 1 if after else len(ids)
        if self._control_ids.isdisjoint(ids[lead:end]):
            return ids[lead:end]
        # The text spells a control token, so split it inside that token and encode the pieces separately. A newline
        # before a piece keeps the tokenizer from adding a leading space.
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

    def _lead_length(self, before: str, ids: list[int]) -> int:
        """How many of the first `ids` belong to `before`, which is a control token, a newline or nothing."""
        if before == "\n":
            return len(self._newline) if ids[: len(self._newline)] == self._newline else 0
        return 1 if before else 0
