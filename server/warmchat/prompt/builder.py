"""Builds a turn's token ids from its path, trimmed to fit the context."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property, lru_cache

from warmchat.cache.interface import common_prefix
from warmchat.constraints.tool_grammar import is_strict
from warmchat.engine.placeholders import Placeholder
from warmchat.output.parsers.markup import opens_reasoning
from warmchat.prompt.history import Dialogue, HistoryRule, native_history
from warmchat.prompt.multimodal.images import PromptImage
from warmchat.prompt.multimodal.inputs import MultimodalInputs
from warmchat.prompt.template import Template
from warmchat.prompt.tokenizer import PromptTokenizer, TokenizerCache
from warmchat.protocol.errors import Refusal
from warmchat.protocol.frames import SentMessage
from warmchat.protocol.messages import Message, text_of
from warmchat.protocol.options import HELD, Options

REPLY_ROOM = 1024  # tokens that trimming leaves for a reply with no `max_tokens`; at most a quarter of the context
TRIM_STEPS = 3  # trimming drops about one part in this many of the context at a time
MESSAGE_OVERHEAD = 5  # a template's tokens around one message, roughly
SHORT_CHARACTERS = 5  # a history with at most this many characters for each token of context may well fit whole
BODY_FIELDS = (*SentMessage.model_fields, "name")


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    opening: str
    dropped: int  # messages left out to fit the context
    shared: int = 0  # leading tokens that are the server's own
    hidden: int = 0  # leading tokens that the client must learn nothing of
    text: str = ""  # as the template wrote it
    placeholders: Mapping[int, Placeholder] = field(default_factory=dict)

    @property
    def ends_in_reasoning(self) -> bool:
        """Whether the template has opened a reasoning block, so that the reply starts inside it."""
        return opens_reasoning(self.text) and not self.opening


def _may_reveal(options: Options) -> bool:
    """Whether the options could show a client the server's system prompt, or move it from the prompt's beginning."""
    steering = options.bad_words, options.word_bias, options.repetition_penalty
    return options.scores_prompt or any(steering) or any(getattr(options, name) for name in HELD)


def _source(path: Sequence[Message], options: Options, today: date, rule: HistoryRule) -> object:
    """All that a prompt depends on."""
    bodies = [tuple(map(message.get, BODY_FIELDS)) for message in path]
    held = repr([getattr(options, name) for name in HELD])  # in which the order of keys counts, and 1 is not True
    return (
        bodies,
        options.max_tokens,
        options.overflow,
        held,
        options.may_call,
        is_strict(options),
        _may_reveal(options),
        today,
        rule,
    )


class PromptBuilder:
    """Safe to call from several threads, even with one memo."""

    def __init__(
        self,
        template: Template,
        encoder: PromptTokenizer,
        context: int,
        system_prompt: str | None,
        vocabulary: int,
        multimodal: MultimodalInputs | None = None,
    ) -> None:
        self.template, self._encoder, self.multimodal = template, encoder, multimodal or MultimodalInputs()
        self._context, self._system_prompt, self._vocabulary = context, system_prompt, vocabulary
        self._hopeless = context * encoder.longest_token  # a text longer than this is not worth tokenising
        self.server_tokens = lru_cache(32)(self._server_tokens)

    @cached_property
    def closing_tokens(self) -> int:
        """How many tokens the template puts after a user's text."""
        first, second = (tokens[::-1] for tokens in self._samples(date.today()))
        return common_prefix(first, second)

    def check(self, options: Options) -> None:
        """Refuse options that no prompt could be built with."""
        self.template.check(options)
        self.multimodal.soft_prompt(options.soft_prompt)

    def cached_prompt(
        self, path: Sequence[Message], options: Options, today: date, tokenizer_cache: TokenizerCache, rule: HistoryRule
    ) -> Prompt | None:
        """The last prompt, if `build` would make it again. This is quick, so a `send` that was prepared is too."""
        source, prompt = tokenizer_cache.last
        return prompt if source == _source(path, options, today, rule) else None

    def build(
        self,
        path: Sequence[Message],
        options: Options,
        today: date,
        tokenizer_cache: TokenizerCache,
        rule: HistoryRule = native_history,
    ) -> Prompt:
        dialogue, soft = rule(path, self._system_prompt), self.multimodal.soft_prompt(options.soft_prompt)
        self.template.check(options)
        tokenizer_cache.next_prompt()
        budget = self._context - min(options.max_tokens or REPLY_ROOM, self._context // 4)
        for first in [0] if options.overflow == "error" else self._trim_points(dialogue, budget, tokenizer_cache):
            text, pictures = self._write(dialogue, first, options, today, tokenizer_cache)
            tokens = (
                None
                if len(text) > self._hopeless
                else [*soft, *self._encode(text, pictures, dialogue, tokenizer_cache)]
            )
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
        if len(tokens) == len(soft):
            raise Refusal("invalid", "content: the prompt is empty", field="content")
        hidden = shared = common_prefix(self.server_tokens(today), tokens)
        if self._system_prompt is not None and _may_reveal(options):
            # The system prompt may lie anywhere. Only what follows the last trace of it is the client's.
            other = rule(path, f"{self._system_prompt} 7")
            changed = self._encode(*self._write(other, first, options, today, tokenizer_cache), other, tokenizer_cache)
            hidden = max(shared, len(tokens) - common_prefix(tokens[::-1], changed[::-1]))
        placeholders = dict(
            item for table in (soft, *(each.placeholders for each in pictures)) for item in table.items()
        )
        dropped = sum(map(len, dialogue.exchanges[:first]))
        prompt = Prompt(tokens, dialogue.opening, dropped, shared, max(hidden, len(soft)), text, placeholders)
        tokenizer_cache.last = (_source(path, options, today, rule), prompt)
        return prompt

    def _write(
        self, dialogue: Dialogue, first: int, options: Options, today: date, tokenizer_cache: TokenizerCache
    ) -> tuple[str, list[PromptImage]]:
        messages = dialogue.messages(first)
        text = self.template.render(messages, dialogue.opening, today, self._encoder.escape, options)
        pictures = self.multimodal.of(messages, tokenizer_cache)
        return self.multimodal.expand(text, pictures), pictures

    def _encode(
        self, text: str, pictures: list[PromptImage], dialogue: Dialogue, tokenizer_cache: TokenizerCache
    ) -> list[int]:
        tokens = self._encoder.encode(text, tokenizer_cache)
        opening = self._encoder.text(dialogue.opening[: self._hopeless]) if self.template.for_encoder else []
        if (highest := max(tokens + opening, default=0)) >= self._vocabulary:  # it would fail everyone's step
            raise Refusal("invalid", f"content: the model has no embedding for token {highest}", field="content")
        tokens = self.multimodal.with_placeholder_ids(tokens, pictures)
        # The id after the vocabulary's last tells the runner where the decoder starts.
        return [*tokens, self._vocabulary, *opening] if self.template.for_encoder and tokens else tokens

    def _server_tokens(self, today: date) -> list[int]:
        """What every prompt begins with, under a system prompt of the server's."""
        if self._system_prompt is None:
            return []
        first, second = self._samples(today)
        return first[: common_prefix(first, second)]

    def _samples(self, today: date) -> Iterator[list[int]]:
        for text in "a7":
            dialogue = native_history(
                [Message(id="", parent="", turn="", role="user", content=text)], self._system_prompt
            )
            rendered = self.template.render(dialogue.messages(0), "", today, self._encoder.escape, Options())
            yield self._encoder.encode(rendered, TokenizerCache())

    def _trim_points(self, dialogue: Dialogue, budget: int, tokenizer_cache: TokenizerCache) -> Iterator[int]:
        """The exchanges at which the prompt might start, in order.

        They are counted from the conversation's start, so they stay put as it grows, and the cache stays good.
        """
        newest = len(dialogue.exchanges) - 1
        short = sum(len(text_of(message)) for message in dialogue.messages(0)) <= self._context * SHORT_CHARACTERS
        if short or not newest:
            yield 0
        if not newest:
            return
        known, tokenizer_cache.message_tokens = tokenizer_cache.message_tokens, {}
        sizes = [
            sum(self._size(message, known, tokenizer_cache) for message in exchange) for exchange in dialogue.exchanges
        ]
        starts = [0, *itertools.accumulate(sizes)]
        step = self._context // TRIM_STEPS
        for index in range(int(short), newest):
            begins_step = index == 0 or starts[index] // step > starts[index - 1] // step
            if begins_step and starts[-1] - starts[index] <= budget:
                yield index
        yield newest

    def _size(self, message: Message, known: dict[tuple[str, int], int], tokenizer_cache: TokenizerCache) -> int:
        text = text_of(message)
        key = (message["id"], len(text))  # a running reply grows under the same id
        if (size := known.get(key)) is None:
            size = self._context if len(text) > self._hopeless else self._encoder.count(text)
            size += sum(len(picture.placeholders) for picture in self.multimodal.of([message], tokenizer_cache))
            size += sum(
                self._encoder.count(str(call["function"])[: self._hopeless]) for call in message.get("tool_calls", ())
            )
        tokenizer_cache.message_tokens[key] = size
        return size + MESSAGE_OVERHEAD
