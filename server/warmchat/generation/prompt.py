"""Builds a turn's token ids from its path, trimmed to fit the context."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property, lru_cache

from warmchat.cache.interface import common_prefix
from warmchat.generation.encoder import Encoder, Memo
from warmchat.generation.exchanges import Dialogue, read_path
from warmchat.generation.template import Template
from warmchat.protocol.errors import Refusal
from warmchat.protocol.frames import SentMessage
from warmchat.protocol.messages import Message, text_of
from warmchat.protocol.options import Options

REPLY_ROOM = 1024  # tokens that trimming leaves for a reply with no `max_tokens`; at most a quarter of the context
TRIM_STEPS = 3  # trimming drops about one part in this many of the context at a time
MESSAGE_OVERHEAD = 5  # a template's tokens around one message, roughly
SHORT_CHARACTERS = 5  # a history with at most this many characters for each token of context may well fit whole
BODY_FIELDS = tuple(SentMessage.model_fields)


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    opening: str
    dropped: int  # messages left out to fit the context
    shared: int = 0  # leading tokens that are the server's own


def _source(path: Sequence[Message], options: Options, today: date) -> object:
    """All that a prompt depends on."""
    bodies = [tuple(map(message.get, BODY_FIELDS)) for message in path]
    return bodies, options.max_tokens, options.overflow, today


class PromptBuilder:
    """Safe to call from several threads, even with one memo."""

    def __init__(
        self, template: Template, encoder: Encoder, context: int, system_prompt: str | None, vocabulary: int
    ) -> None:
        self.template, self._encoder = template, encoder
        self._context, self._system_prompt, self._vocabulary = context, system_prompt, vocabulary
        self._hopeless = context * encoder.longest_token  # a text longer than this is not worth tokenising
        self.server_tokens = lru_cache(32)(self._server_tokens)

    @cached_property
    def closing_tokens(self) -> int:
        """How many tokens the template puts after a user's text."""
        first, second = (tokens[::-1] for tokens in self._samples(date.today()))
        return common_prefix(first, second)

    def recall(self, path: Sequence[Message], options: Options, today: date, memo: Memo) -> Prompt | None:
        """The last prompt, if `build` would make it again. This is quick, so a `send` that was prepared is too."""
        source, prompt = memo.last
        return prompt if source == _source(path, options, today) else None

    def build(self, path: Sequence[Message], options: Options, today: date, memo: Memo) -> Prompt:
        dialogue = read_path(path, self._system_prompt)
        memo.next_prompt()
        budget = self._context - min(options.max_tokens or REPLY_ROOM, self._context // 4)
        for first in [0] if options.overflow == "error" else self._trim_points(dialogue, budget, memo):
            text = self.template.render(dialogue.messages(first), dialogue.opening, today, self._encoder.escape)
            tokens = None if len(text) > self._hopeless else self._encoder.encode(text, memo)
            if tokens is not None and len(tokens) <= budget:
                break
        if tokens is None or len(tokens) >= self._context:
            count = len(text) // self._encoder.longest_token if tokens is None else len(tokens)
            what = "the conversation needs" if options.overflow == "error" else "the newest exchange alone needs"
            raise Refusal(
                "context_overflow",
                f"{what} {'at least ' if tokens is None else ''}{count} tokens, "
                f"and the context of {self._context} must also hold a reply",
                prompt_tokens=count,
                context=self._context,
            )
        if not tokens:
            raise Refusal("invalid", "content: the prompt is empty", field="content")
        if max(tokens) >= self._vocabulary:  # it would fail the step for everyone in the batch
            raise Refusal("invalid", f"content: the model has no embedding for token {max(tokens)}", field="content")
        shared = common_prefix(self.server_tokens(today), tokens)
        prompt = Prompt(tokens, dialogue.opening, sum(map(len, dialogue.exchanges[:first])), shared)
        memo.last = (_source(path, options, today), prompt)
        return prompt

    def _server_tokens(self, today: date) -> list[int]:
        """What every prompt begins with, under a system prompt of the server's."""
        if self._system_prompt is None:
            return []
        first, second = self._samples(today)
        return first[: common_prefix(first, second)]

    def _samples(self, today: date) -> Iterator[list[int]]:
        for text in "a7":
            dialogue = read_path([Message(id="", parent="", turn="", role="user", content=text)], self._system_prompt)
            rendered = self.template.render(dialogue.messages(0), "", today, self._encoder.escape)
            yield self._encoder.encode(rendered, Memo())

    def _trim_points(self, dialogue: Dialogue, budget: int, memo: Memo) -> Iterator[int]:
        """The exchanges at which the prompt might start, in order.

        They are counted from the conversation's start, so they stay put as it grows, and the cache stays good.
        """
        newest = len(dialogue.exchanges) - 1
        short = sum(len(text_of(message)) for message in dialogue.messages(0)) <= self._context * SHORT_CHARACTERS
        if short or not newest:
            yield 0
        if not newest:
            return
        known, memo.message_tokens = memo.message_tokens, {}
        sizes = [sum(self._size(message, known, memo) for message in exchange) for exchange in dialogue.exchanges]
        starts = [0, *itertools.accumulate(sizes)]
        step = self._context // TRIM_STEPS
        for index in range(int(short), newest):
            begins_step = index == 0 or starts[index] // step > starts[index - 1] // step
            if begins_step and starts[-1] - starts[index] <= budget:
                yield index
        yield newest

    def _size(self, message: Message, known: dict[tuple[str, int], int], memo: Memo) -> int:
        text = text_of(message)
        key = (message["id"], len(text))  # a running reply grows under the same id
        if (size := known.get(key)) is None:
            size = self._context if len(text) > self._hopeless else self._encoder.count(text)
        memo.message_tokens[key] = size
        return size + MESSAGE_OVERHEAD
