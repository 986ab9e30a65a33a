"""Builds a turn's token ids from its path, trimmed to fit the context."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property, lru_cache

from warmchat.cache.interface import common_prefix
from warmchat.constraints.tool_grammar import is_strict
from warmchat.engine.placeholders import Placeholder
from warmchat.prompt.history import Dialogue, HistoryRule, native_history
from warmchat.prompt.multimodal.images import PromptImage
from warmchat.prompt.multimodal.inputs import MultimodalInputs
from warmchat.prompt.template import Template
from warmchat.prompt.template_sources import RAW
from warmchat.prompt.tokenizer import PromptTokenizer, TokenizerCache
from warmchat.protocol.errors import Refusal, bad_option
from warmchat.protocol.frames import SentMessage
from warmchat.protocol.messages import Message, text_of
from warmchat.protocol.options import PROMPT_OPTIONS, Options

REPLY_ROOM = 1024  # tokens that trimming leaves for a reply with no `max_tokens`; at most a quarter of the context
TRIM_STEPS = 3  # trimming drops about 1/TRIM_STEPS of the context at a time
MESSAGE_OVERHEAD = 5  # a template's tokens around one message, roughly
CHARACTERS_PER_TOKEN = 5  # a generous estimate, used to decide whether to try a history untrimmed first
BODY_FIELDS = (*SentMessage.model_fields, "name")


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    opening: str  # the text that the reply begins with, if it continues a message
    dropped: int  # messages left out to fit the context
    shared_length: int = 0  # leading tokens that every identity shares: the server's system prompt
    hidden_length: int = 0  # leading tokens that scores and logits processors must not reveal to the client
    text: str = ""  # as the template wrote it
    placeholders: Mapping[int, Placeholder] = field(default_factory=dict)
    ends_in_reasoning: bool = False  # the template has opened a reasoning block, so the reply starts inside it
    is_raw: bool = False  # no template made it, so the reply has no markup and simply continues it


def _may_reveal(options: Options) -> bool:
    """Whether the options could show a client the server's system prompt, or move it from the prompt's beginning."""
    lookback_options = options.bad_words, options.word_bias, options.repetition_penalty
    return options.scores_prompt or any(lookback_options) or any(getattr(options, name) for name in PROMPT_OPTIONS)


def _prompt_inputs(path: Sequence[Message], options: Options, today: date, rule: HistoryRule) -> object:
    """All that a prompt depends on."""
    bodies = [tuple(map(message.get, BODY_FIELDS)) for message in path]
    # Compared as text, so that the order of keys counts and 1 differs from True.
    inherited = repr([getattr(options, name) for name in PROMPT_OPTIONS])
    return (
        bodies,
        options.max_tokens,
        options.overflow,
        inherited,
        options.may_call,
        is_strict(options),
        _may_reveal(options),
        today,
        rule,
    )


class PromptBuilder:
    """Safe to call from several threads, even with the same `TokenizerCache`."""

    def __init__(
        self,
        template: Template,
        tokenizer: PromptTokenizer,
        context: int,
        system_prompt: str | None,
        vocabulary: int,
        multimodal: MultimodalInputs | None = None,
    ) -> None:
        self.template, self._tokenizer, self.multimodal = template, tokenizer, multimodal or MultimodalInputs()
        self._context, self._system_prompt, self._vocabulary = context, system_prompt, vocabulary
        self._max_characters = context * tokenizer.longest_token  # a text longer than this is not worth tokenising
        self.server_tokens = lru_cache(32)(self._server_tokens)

    @cached_property
    def closing_tokens(self) -> int:
        """How many tokens the template puts after a user's text."""
        first, second = (tokens[::-1] for tokens in self._sample_prompts(date.today()))
        return common_prefix(first, second)

    def check(self, options: Options) -> Mapping[int, Placeholder]:
        """Refuse options that no prompt could be built with. Returns their soft prompt."""
        self.template.check(options)
        if len(soft_prompt := self.multimodal.soft_prompt(options.soft_prompt)) >= self._context:
            reason = f"its {len(soft_prompt)} rows fill the context of {self._context}"
            raise bad_option("invalid", "soft_prompt", reason)
        return soft_prompt

    def cached_prompt(
        self, path: Sequence[Message], options: Options, today: date, cache: TokenizerCache, rule: HistoryRule
    ) -> Prompt | None:
        """The last prompt, if `build` would make the same one.

        It is quick, so a `send` after a `prepare` needs no worker.
        """
        inputs, prompt = cache.last_prompt
        return prompt if inputs == _prompt_inputs(path, options, today, rule) else None

    def build(
        self,
        path: Sequence[Message],
        options: Options,
        today: date,
        cache: TokenizerCache,
        rule: HistoryRule = native_history,
    ) -> Prompt:
        dialogue, soft_prompt = rule(path, self._system_prompt), self.check(options)
        cache.next_prompt()
        budget = self._context - min(options.max_tokens or REPLY_ROOM, self._context // 4)
        starts = [0] if options.overflow == "error" else self._trim_points(dialogue, budget, cache)
        for first in starts:
            text, images = self._render(dialogue, first, options, today, cache)
            tokens = None
            if len(text) <= self._max_characters:
                tokens = [*soft_prompt, *self._encode(text, images, dialogue, cache)]
                if len(tokens) <= budget:
                    break
        if tokens is None:
            raise self._overflow(options, len(text) // self._tokenizer.longest_token, is_exact=False)
        if len(tokens) >= self._context:
            raise self._overflow(options, len(tokens), is_exact=True)
        if len(tokens) == len(soft_prompt):
            raise Refusal("invalid", "content: the prompt is empty", field="content")
        hidden_length = shared_length = common_prefix(self.server_tokens(today), tokens)
        if self._system_prompt is not None and _may_reveal(options):
            # The template may put the system prompt anywhere. Render the prompt again with a different one: only the
            # suffix that both share is safe to reveal.
            other = rule(path, f"{self._system_prompt} 7")
            changed = self._encode(*self._render(other, first, options, today, cache), other, cache)
            hidden_length = max(shared_length, len(tokens) - common_prefix(tokens[::-1], changed[::-1]))
        placeholders = dict(soft_prompt)
        for image in images:
            placeholders.update(image.placeholders)
        dropped = sum(map(len, dialogue.exchanges[:first]))
        prompt = Prompt(
            tokens,
            dialogue.opening,
            dropped,
            shared_length,
            max(hidden_length, len(soft_prompt)),
            text,
            placeholders,
            ends_in_reasoning=not dialogue.opening and self.template.format.opens_reasoning(text),
            is_raw=self.template.source == RAW,
        )
        cache.last_prompt = (_prompt_inputs(path, options, today, rule), prompt)
        return prompt

    def tokenize(self, text: str, *, as_prompt: bool) -> list[int]:
        """With no template: a control token in `text` is that token. A prompt gets the BOS that the model expects."""
        if len(text) > self._max_characters:
            count = len(text) // self._tokenizer.longest_token
            raise self._overflow(Options(overflow="error"), count, is_exact=False)
        return self._tokenizer.encode_raw(self.template.framed(text) if as_prompt else text)

    def build_raw(self, given: str | Sequence[int], options: Options) -> Prompt:
        """For a client that does its own templating."""
        if self._system_prompt is not None:
            raise Refusal(
                "unsupported", "prompt: this server sets a system prompt, so it needs messages", field="prompt"
            )
        tokens = self.tokenize(given, as_prompt=True) if isinstance(given, str) else list(given)
        if not tokens or not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
            text = f"prompt: expected some text, or token ids from 0 to {self._vocabulary - 1}"
            raise Refusal("invalid", text, field="prompt")
        soft_prompt = self.multimodal.soft_prompt(options.soft_prompt)
        tokens = [*soft_prompt, *tokens, *([self._vocabulary] if self.template.for_encoder else [])]
        if len(tokens) >= self._context:
            raise self._overflow(options, len(tokens), is_exact=True)
        return Prompt(tokens, "", 0, hidden_length=len(soft_prompt), placeholders=dict(soft_prompt), is_raw=True)

    def _overflow(self, options: Options, count: int, *, is_exact: bool) -> Refusal:
        what = "the conversation" if options.overflow == "error" else "the newest exchange alone"
        amount = str(count) if is_exact else f"at least {count}"
        text = f"{what} needs {amount} tokens, and the context of {self._context} must also hold a reply"
        return Refusal("context_overflow", text, prompt_tokens=count, context=self._context)

    def _render(
        self, dialogue: Dialogue, first: int, options: Options, today: date, cache: TokenizerCache
    ) -> tuple[str, list[PromptImage]]:
        messages = dialogue.messages(first)
        # A template may leave out some of an assistant's text, such as its reasoning.
        characters = sum(len(text_of(message)) for message in messages if message["role"] != "assistant")
        fewest = max(self.multimodal.fewest_tokens(messages), characters // self._tokenizer.longest_token)
        if fewest >= self._context:
            raise self._overflow(options, fewest, is_exact=False)
        text = self.template.render(messages, dialogue.opening, today, self._tokenizer.escape, options)
        images = self.multimodal.open_all(messages, cache)
        return self.multimodal.expand(text, images), images

    def _encode(self, text: str, images: list[PromptImage], dialogue: Dialogue, cache: TokenizerCache) -> list[int]:
        tokens = self._tokenizer.encode(text, cache)
        opening = []
        if self.template.for_encoder:
            opening = self._tokenizer.encode_plain(dialogue.opening[: self._max_characters])
        # A token without an embedding would fail the whole batch, and so other clients' replies.
        if (highest := max(tokens + opening, default=0)) >= self._vocabulary:
            raise Refusal("invalid", f"content: the model has no embedding for token {highest}", field="content")
        tokens = self.multimodal.with_placeholder_ids(tokens, images)
        # The id after the vocabulary's last tells the runner where the decoder starts.
        return [*tokens, self._vocabulary, *opening] if self.template.for_encoder and tokens else tokens

    def _server_tokens(self, today: date) -> list[int]:
        """The tokens that every prompt begins with when the server sets the system prompt."""
        if self._system_prompt is None:
            return []
        first, second = self._sample_prompts(today)
        return first[: common_prefix(first, second)]

    def _sample_prompts(self, today: date) -> Iterator[list[int]]:
        """Two prompts that differ only in the user's text."""
        for text in "a7":
            dialogue = native_history(
                [Message(id="", parent="", turn="", role="user", content=text)], self._system_prompt
            )
            rendered = self.template.render(dialogue.messages(0), "", today, self._tokenizer.escape, Options())
            yield self._tokenizer.encode(rendered, TokenizerCache())

    def _trim_points(self, dialogue: Dialogue, budget: int, cache: TokenizerCache) -> Iterator[int]:
        """The indices of the exchanges at which the prompt might start, in order.

        They are counted from the conversation's start, so they do not move as it grows, and the cached prefix stays
        valid.
        """
        newest = len(dialogue.exchanges) - 1
        characters = sum(len(text_of(message)) for message in dialogue.messages(0))
        room = self._context - 1 - self.multimodal.fewest_tokens(dialogue.messages(0))
        may_fit_whole = characters <= room * CHARACTERS_PER_TOKEN
        if may_fit_whole or not newest:
            yield 0
        if not newest:
            return
        previous_counts, cache.message_tokens = cache.message_tokens, {}
        sizes = [
            sum(self._message_tokens(message, previous_counts, cache) for message in exchange)
            for exchange in dialogue.exchanges
        ]
        starts = [0, *itertools.accumulate(sizes)]
        step = self._context // TRIM_STEPS
        for index in range(1 if may_fit_whole else 0, newest):
            begins_step = index == 0 or starts[index] // step > starts[index - 1] // step
            if begins_step and starts[-1] - starts[index] <= budget:
                yield index
        yield newest

    def _message_tokens(
        self, message: Message, previous_counts: dict[tuple[str, int], int], cache: TokenizerCache
    ) -> int:
        text = text_of(message)
        key = (message["id"], len(text))  # a running reply grows under the same id
        if (size := previous_counts.get(key)) is None:
            size = self._context if len(text) > self._max_characters else self._tokenizer.count(text)
            fewest = self.multimodal.fewest_tokens([message])
            size += fewest if fewest >= self._context else self.multimodal.count_tokens(message)
            size += sum(
                self._tokenizer.count(str(call["function"])[: self._max_characters])
                for call in message.get("tool_calls", ())
            )
        cache.message_tokens[key] = size
        return size + MESSAGE_OVERHEAD
