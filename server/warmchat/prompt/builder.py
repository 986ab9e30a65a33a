"""Builds a turn's token ids from its path, trimmed to fit the context."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property, lru_cache

from warmchat.assistant_file import Assistant
from warmchat.cache.types import common_prefix
from warmchat.constraints.tool_grammar import is_strict
from warmchat.engine.placeholders import Placeholder, PlaceholderEmbeddings
from warmchat.prompt.history import SYNTHETIC_ID, Dialogue, HistoryRule, native_history
from warmchat.prompt.multimodal.images import PromptImage
from warmchat.prompt.multimodal.inputs import MultimodalInputs
from warmchat.prompt.template.render import Template
from warmchat.prompt.template.sources import RAW
from warmchat.prompt.tokenizer import PromptTokenizer, TokenizerCache
from warmchat.prompt.trimming import CountTokens, Cut, Trimmer, latest_window
from warmchat.protocol.errors import Refusal, bad_option
from warmchat.protocol.frames import SentMessage
from warmchat.protocol.messages import Message, Window, text_of
from warmchat.protocol.options import HELD, PROMPT_OPTIONS, Options

REPLY_ROOM = 1024  # tokens that trimming leaves for a reply with no `max_tokens`; at most a quarter of the context
MESSAGE_OVERHEAD = 5  # a template's tokens around one message, roughly
# Generous estimates, used to decide whether to try a history untrimmed first.
CHARACTERS_PER_TOKEN, LEAST_MESSAGE_OVERHEAD = 5, 3
BODY_FIELDS = (*(SentMessage.model_fields.keys() - {"metadata"}), "name", "erased", "summary", "window", "steps")


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    opening: str  # the text that the reply begins with, if it continues a message
    dropped: int  # messages left out to fit the context
    shared_length: int = 0  # leading tokens that every identity shares: the server's system prompt
    hidden_length: int = 0  # leading tokens that scores and logits processors must not reveal to the client
    text: str = ""  # as the template wrote it
    placeholders: Sequence[Placeholder] = ()  # one for each negative token
    ends_in_reasoning: bool = False  # the template has opened a reasoning block, so the reply starts inside it
    is_raw: bool = False  # no template made it, so the reply has no markup and simply continues it
    window: Window | None = None
    messages: Sequence[Message] = ()  # those that it was made from, less the server's system prompt

    def new_embeddings(self) -> PlaceholderEmbeddings | None:
        """For one reply or one prefetch."""
        return PlaceholderEmbeddings(self.tokens, self.placeholders) if self.placeholders else None


def _may_reveal(options: Options) -> bool:
    """Whether the options could show a client the server's system prompt, or move it from the prompt's beginning."""
    lookback_options = options.bad_words, options.word_bias, options.repetition_penalty, options.dry_multiplier
    return options.scores_prompt or any(lookback_options) or any(getattr(options, name) for name in PROMPT_OPTIONS)


def _prompt_settings(options: Options, today: date, rule: HistoryRule) -> object:
    """All that a prompt depends on, apart from its path."""
    # Compared as text, so that the order of keys counts and 1 differs from True.
    inherited = repr([getattr(options, name) for name in PROMPT_OPTIONS])
    return (
        options.assistant,
        options.max_tokens,
        options.overflow,
        inherited,
        options.may_call,
        is_strict(options),
        _may_reveal(options),
        today,
        rule,
    )


def _has_same_bodies(earlier: Sequence[Message], path: Sequence[Message]) -> bool:
    """The newest messages are compared first, as they are the likeliest to differ."""
    return len(earlier) == len(path) and all(
        old is new or all(old.get(name) == new.get(name) for name in BODY_FIELDS)
        for old, new in zip(reversed(earlier), reversed(path), strict=True)
    )


def _with_new_ids(prompt: Prompt, earlier: Sequence[Message], path: Sequence[Message]) -> Prompt:
    """The messages of a `prepare` had other ids than they get when they are sent."""
    if not prompt.window:
        return prompt
    new_ids, window = {old["id"]: new["id"] for old, new in zip(earlier, path, strict=True)}, prompt.window.copy()
    window["first"] = new_ids[window["first"]]
    if "cleared_until" in window:
        window["cleared_until"] = new_ids[window["cleared_until"]]
    return replace(prompt, window=window)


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
        assistants: Mapping[str, Assistant] | None = None,
    ) -> None:
        self._assistants = assistants or {}
        self.template, self._tokenizer, self.multimodal = template, tokenizer, multimodal or MultimodalInputs()
        self.context, self._system_prompt, self._vocabulary = context, system_prompt, vocabulary
        self._max_characters = context * tokenizer.longest_token  # a text longer than this is not worth tokenising
        self._common_start = lru_cache(64 + len(self._assistants))(self._find_common_start)

    @cached_property
    def closing_tokens(self) -> int:
        """How many tokens the template puts after a user's text."""
        first, second = (tokens[::-1] for tokens in self._sample_prompts(date.today(), Options()))
        return common_prefix(first, second)

    def system_prompt(self, options: Options) -> str | None:
        """The one that the server sets, if it does: the turn's assistant's, or else its own."""
        if options.assistant and options.assistant not in self._assistants:
            raise bad_option("invalid", "assistant", "this server has no such assistant")
        return self._assistants[options.assistant].system if options.assistant else self._system_prompt

    def server_tokens(self, today: date, options: Options) -> list[int]:
        """The tokens that such a prompt begins with for every identity. Nothing of a client's may go into them."""
        if self.system_prompt(options) is None:
            return []
        shared = Options()
        if assistant := self._assistants.get(options.assistant or ""):
            own = {"assistant": options.assistant, "tools": options.tools if assistant.mcp else None}
            shared = assistant.options.model_copy(update=own)
        return self._common_start(today, shared.model_dump_json(include=set(HELD)))

    def check(self, options: Options) -> Mapping[int, Placeholder]:
        """Refuse options that no prompt could be built with. Returns their soft prompt."""
        self.template.check(options)
        if len(soft_prompt := self.multimodal.soft_prompt(options.soft_prompt)) >= self.context:
            reason = f"its {len(soft_prompt)} rows fill the context of {self.context}"
            raise bad_option("invalid", "soft_prompt", reason)
        return soft_prompt

    def cached_prompt(
        self, path: Sequence[Message], options: Options, today: date, cache: TokenizerCache, rule: HistoryRule
    ) -> Prompt | None:
        """The last prompt, if `build` would make the same one.

        It is quick, so a `send` after a `prepare` needs no worker.
        """
        settings, earlier, prompt = cache.last_prompt
        if not (_has_same_bodies(earlier, path) and settings == _prompt_settings(options, today, rule)):
            return None
        return _with_new_ids(prompt, earlier, path)

    def build(
        self,
        path: Sequence[Message],
        options: Options,
        today: date,
        cache: TokenizerCache,
        rule: HistoryRule = native_history,
        *,
        is_next_trim: bool = False,
    ) -> Prompt:
        """With `is_next_trim`, it leaves out what the path's next trim will, even if that is not needed yet."""
        cache.next_prompt()
        try:
            prompt = self._build(path, options, today, cache, rule, is_next_trim)
        except Refusal as refusal:
            if refusal.code != "context_overflow" or options.overflow != "compact":
                raise
            # The newest exchange matters more than the summary.
            prompt = self._build(
                path, options.model_copy(update={"overflow": "trim"}), today, cache, rule, is_next_trim
            )
        # The last message is copied, as the caller may go on to record the prompt's window on it.
        cache.last_prompt = (_prompt_settings(options, today, rule), [*path[:-1], *map(copy, path[-1:])], prompt)
        return prompt

    def trimmer(self, dialogue: Dialogue, path: Sequence[Message], overflow: str | None, count: CountTokens) -> Trimmer:
        earlier = None if overflow == "error" else latest_window(path, self.context)
        return Trimmer(dialogue, earlier, self.context, count, uses_summaries=overflow == "compact")

    def token_counter(self, cache: TokenizerCache) -> CountTokens:
        """The cache then keeps only the counts that this one is asked for."""
        previous, counts = cache.message_tokens, dict[tuple[str, int], int]()

        def count(message: Message) -> int:
            key = (message["id"], len(text_of(message)))  # a running reply grows under the same id
            counts[key] = tokens = previous.get(key) or counts.get(key) or self._message_tokens(message)
            cache.message_tokens = counts
            return tokens

        return count

    def count_tokens(self, text: str) -> int:
        return self.context if len(text) > self._max_characters else self._tokenizer.count(text)

    def _build(
        self,
        path: Sequence[Message],
        options: Options,
        today: date,
        cache: TokenizerCache,
        rule: HistoryRule,
        is_next_trim: bool,
    ) -> Prompt:
        system_prompt = self.system_prompt(options)
        dialogue, soft_prompt, count = rule(path, system_prompt), self.check(options), self.token_counter(cache)
        trimmer = self.trimmer(dialogue, path, options.overflow, count)
        budget = self.context - min(options.max_tokens or REPLY_ROOM, self.context // 4)
        for cut in [Cut()] if options.overflow == "error" else self._cuts(trimmer, budget, is_next_trim):
            messages, tokens = trimmer.messages(cut), None
            if (fewest := self._fewest_tokens(messages)) < self.context:
                text, images = self._render(messages, dialogue, options, today, cache)
                fewest = len(text) // self._tokenizer.longest_token
                if len(text) <= self._max_characters:
                    tokens = [*soft_prompt, *self._encode(text, images, dialogue, cache)]
                    if len(tokens) <= budget:
                        break
        if tokens is None:
            raise self._overflow(options, fewest, is_exact=False)
        if len(tokens) >= self.context:
            raise self._overflow(options, len(tokens), is_exact=True)
        if len(tokens) == len(soft_prompt):
            raise Refusal("invalid", "content: the prompt is empty", field="content")
        hidden_length = shared_length = common_prefix(self.server_tokens(today, options), tokens)
        if system_prompt is not None and _may_reveal(options):
            # The template may put the system prompt anywhere. Render the prompt again with a different one: only the
            # suffix that both share is safe to reveal.
            other = rule(path, f"{system_prompt} 7")
            messages = self.trimmer(other, path, options.overflow, count).messages(cut)
            changed = self._encode(*self._render(messages, other, options, today, cache), other, cache)
            hidden_length = max(shared_length, len(tokens) - common_prefix(tokens[::-1], changed[::-1]))
        placeholders = [*soft_prompt.values(), *(each for image in images for each in image.placeholders.values())]
        return Prompt(
            tokens,
            dialogue.opening,
            trimmer.dropped(cut),
            shared_length,
            max(hidden_length, len(soft_prompt)),
            text,
            placeholders,
            ends_in_reasoning=not dialogue.opening and self.template.format.opens_reasoning(text),
            is_raw=self.template.source == RAW,
            window=trimmer.window(cut),
            messages=[each for each in messages if system_prompt is None or each["id"] != SYNTHETIC_ID],
        )

    def tokenize(self, text: str, *, as_prompt: bool) -> list[int]:
        """With no template: a control token in `text` is that token. A prompt gets the BOS that the model expects."""
        if len(text) > self._max_characters:
            count = len(text) // self._tokenizer.longest_token
            raise self._overflow(Options(overflow="error"), count, is_exact=False)
        return self._tokenizer.encode_raw(self.template.framed(text) if as_prompt else text)

    def build_raw(self, given: str | Sequence[int], options: Options) -> Prompt:
        """For a client that does its own templating."""
        if self.system_prompt(options) is not None:
            raise Refusal(
                "unsupported", "prompt: this server sets a system prompt, so it needs messages", field="prompt"
            )
        tokens = self.tokenize(given, as_prompt=True) if isinstance(given, str) else list(given)
        if not tokens or not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
            text = f"prompt: expected some text, or token ids from 0 to {self._vocabulary - 1}"
            raise Refusal("invalid", text, field="prompt")
        soft_prompt = self.multimodal.soft_prompt(options.soft_prompt)
        tokens = [*soft_prompt, *tokens, *([self._vocabulary] if self.template.for_encoder else [])]
        if len(tokens) >= self.context:
            raise self._overflow(options, len(tokens), is_exact=True)
        placeholders = list(soft_prompt.values())
        return Prompt(tokens, "", 0, hidden_length=len(soft_prompt), placeholders=placeholders, is_raw=True)

    def _overflow(self, options: Options, count: int, *, is_exact: bool) -> Refusal:
        what = "the conversation" if options.overflow == "error" else "the newest exchange alone"
        amount = str(count) if is_exact else f"at least {count}"
        text = f"{what} needs {amount} tokens, and the context of {self.context} must also hold a reply"
        return Refusal("context_overflow", text, prompt_tokens=count, context=self.context)

    def _fewest_tokens(self, messages: list[Message]) -> int:
        # A template may leave out some of an assistant's text, such as its reasoning.
        characters = sum(len(text_of(message)) for message in messages if message["role"] != "assistant")
        return max(self.multimodal.fewest_tokens(messages), characters // self._tokenizer.longest_token)

    def _render(
        self, messages: list[Message], dialogue: Dialogue, options: Options, today: date, cache: TokenizerCache
    ) -> tuple[str, list[PromptImage]]:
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

    def _find_common_start(self, today: date, options: str) -> list[int]:
        first, second = self._sample_prompts(today, Options.model_validate_json(options))
        return first[: common_prefix(first, second)]

    def _sample_prompts(self, today: date, options: Options) -> Iterator[list[int]]:
        """Two prompts that differ only in the user's text."""
        for text in "a7":
            dialogue = native_history(
                [Message(id="", parent="", turn="", role="user", content=text)], self.system_prompt(options)
            )
            messages = [*dialogue.leading, *dialogue.messages_from(0)]
            rendered = self.template.render(messages, "", today, self._tokenizer.escape, options)
            yield self._tokenizer.encode(rendered, TokenizerCache())

    def _cuts(self, trimmer: Trimmer, budget: int, is_next_trim: bool) -> Iterator[Cut]:
        """Most prompts need no new trim, and then no message is counted by itself."""
        messages = trimmer.messages(trimmer.floor)
        room = self.context - 1 - self.multimodal.fewest_tokens(messages) - LEAST_MESSAGE_OVERHEAD * len(messages)
        may_fit = sum(len(text_of(message)) for message in messages) <= room * CHARACTERS_PER_TOKEN
        if may_fit and not is_next_trim:
            yield trimmer.floor
        yield from trimmer.cuts(budget, from_floor=not (may_fit or is_next_trim))

    def _message_tokens(self, message: Message) -> int:
        fewest = self.multimodal.fewest_tokens([message])
        images = fewest if fewest >= self.context else self.multimodal.count_tokens(message)
        calls = sum(self.count_tokens(str(call["function"])) for call in message.get("tool_calls", ()))
        return self.count_tokens(text_of(message)) + images + calls + MESSAGE_OVERHEAD
