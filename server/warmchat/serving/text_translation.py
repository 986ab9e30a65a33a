"""Lets a draft model with another tokenizer guess a reply, by way of its text.

The draft model reads the end of the conversation in its own chat template, and then the reply so far.
"""

import codecs
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from warmchat.engine.speculative.translation import Guess
from warmchat.output.vocabulary import Vocabulary
from warmchat.protocol.messages import Message, text_of
from warmchat.sampling.params import NoiseKeys

# A draft step slows with the length of its KV, and a small model makes little use of distant text. Each window moves
# in large steps, so that its KV is reused in between.
HISTORY_CHARACTERS, HISTORY_STEP = 3000, 1500
REPLY_TOKENS, REPLY_STEP = 1024, 512
TAIL_BYTES = 48  # of the reply's end, which is tokenised again at each step as later text may change its tokens


@dataclass(frozen=True, slots=True)
class DraftText:
    """How a draft model reads and writes text."""

    vocabulary: Vocabulary
    noise_keys: NoiseKeys
    build_prompt: Callable[[list[Message]], list[int] | None]  # None if its template refuses the messages


def recent_messages(messages: Sequence[Message]) -> list[Message]:
    """The text of the last `HISTORY_CHARACTERS` or fewer, as users' and assistants' messages."""
    texts = [text_of(message) for message in messages]
    excess = sum(map(len, texts)) - HISTORY_CHARACTERS
    skipped, recent = max(0, -(-excess // HISTORY_STEP) * HISTORY_STEP), []
    for message, text in zip(messages, texts, strict=True):
        if skipped < len(text):
            role = "user" if message["role"] == "tool" else message["role"]
            recent.append(Message(id="", parent="", turn="", role=role, content=text[skipped:]))
        skipped = max(0, skipped - len(text))
    return recent


class TextTranslation:
    """See `Translation`."""

    def __init__(self, target: Vocabulary, draft: DraftText, messages: Sequence[Message], opening: str) -> None:
        """`opening` is the text that the reply continues."""
        self._target, self._draft, self._messages = target, draft, messages
        self._settled: list[int] = []  # the draft model's tokens for the reply's text, but for its tail
        self._tail, self._spelled = opening[-HISTORY_CHARACTERS:].encode(), 0

    @cached_property
    def _prompt(self) -> list[int] | None:
        return self._draft.build_prompt(recent_messages(self._messages)) if self._messages else []

    def to_draft_model(self, reply: Sequence[int]) -> list[int] | None:
        draft = self._draft.vocabulary
        self._tail += self._target.spell(reply[self._spelled :])
        self._spelled = len(reply)
        text, rest = _whole_characters(self._tail)
        if self._prompt is None or rest:
            return None
        if len(self._tail) > TAIL_BYTES and (cut := _last_boundary(text)):
            self._settled += draft.encode(text[:cut])
            text = text[cut:]
            self._tail = text.encode()
            while len(self._settled) > REPLY_TOKENS:
                del self._settled[:REPLY_STEP]
        return [*self._prompt, *self._settled, *draft.encode(text)]

    def to_target(self, pieces: Sequence[int]) -> list[Guess] | None:
        spellings = [self._draft.vocabulary.spell([piece]) for piece in pieces]
        if not all(spellings):
            return None
        piece_ends, guesses, start = list(itertools.accumulate(map(len, spellings))), [], 0
        for token in self._target.encode(_whole_characters(b"".join(spellings))[0]):
            if not (length := len(self._target.spell([token]))):  # the text spells a control token
                return None
            first = min(sum(end <= start for end in piece_ends), len(pieces) - 1)
            start += length
            guesses.append(Guess(token, range(first, min(1 + sum(end < start for end in piece_ends), len(pieces)))))
        return guesses


def _whole_characters(data: bytes) -> tuple[str, bytes]:
    """The text, and the bytes of an unfinished last character."""
    text, length = codecs.utf_8_decode(data, "replace", False)
    return text, data[length:]


def _last_boundary(text: str) -> int:
    """The last place that tokenizers do not merge across: a space between words, or else any place in a long text."""
    spaces = (index for index in range(len(text) - 2, 0, -1) if text[index] == " " and not text[index - 1].isspace())
    return next(spaces, 0) or (len(text) - TAIL_BYTES // 4 if len(text) > 2 * TAIL_BYTES else 0)
