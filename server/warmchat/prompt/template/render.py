"""Renders messages with the chat template."""

import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property, partial
from typing import Any

import jinja2

from warmchat.constraints.tool_grammar import is_strict
from warmchat.errors import first_line
from warmchat.output.formats.markup import ReplyFormat
from warmchat.prompt.template.format_detection import detect_format, fallback_format
from warmchat.prompt.template.jinja import JinjaTemplate
from warmchat.prompt.template.messages import (
    IMAGE,
    Escape,
    TemplateMessages,
    alternating,
    entry_for,
    has_image,
    with_content_parts,
    with_every_field,
    with_preamble,
    with_tool_names,
)
from warmchat.prompt.template.samples import ANSWER, QUESTION
from warmchat.prompt.template.sources import (
    FIXED_CLOCK,
    FOR_ENCODER,
    PLAIN,
    PLAIN_STOPS,
    RAW,
    date_codes,
    find_source,
    for_python,
    tool_variables,
)
from warmchat.prompt.template.thinking import SWITCH, ThinkingControls, is_switched_off
from warmchat.prompt.template.tool_text import with_calls_as_text, with_results_as_text, with_tools_as_text
from warmchat.prompt.template.traits import TemplateTraits
from warmchat.protocol.errors import Refusal, bad_option
from warmchat.protocol.messages import Message, text_of
from warmchat.protocol.model import suggestion
from warmchat.protocol.options import Options

RESERVED_NAMES = {"messages", "conversations", "warmchat_date", "strftime_now", "raise_exception", "self"}
TEMPLATE_ERRORS = (
    jinja2.TemplateError,
    TypeError,
    ValueError,
    LookupError,
    ArithmeticError,
    AttributeError,
    RecursionError,
)


class Template:
    def __init__(
        self, tokenizer: Any, given: str | None, *, for_encoder: bool = False, preamble: Sequence[dict[str, str]] = ()
    ) -> None:
        """A template `for_encoder` renders an encoder-decoder model's input, and leaves out the reply's opening.

        `preamble` is that of the model's `Container`.
        """
        self._tokenizer, self.for_encoder, self._preamble = tokenizer, for_encoder, preamble
        self.image_text = ""  # what the model's own template writes for an image; it is set if images are on
        self.source = for_python(find_source(tokenizer, given, FOR_ENCODER if for_encoder else PLAIN))
        has_named_templates = given is None and isinstance(tokenizer.chat_template, dict)
        self._tool_source = tokenizer.chat_template.get("tool_use", self.source) if has_named_templates else self.source
        self.text = self.source + self._tool_source  # in which to look for control tokens
        self.response_template: dict[str, Any] = (given is None and getattr(tokenizer, "response_template", None)) or {}
        self.stops = PLAIN_STOPS if self.source == PLAIN else ()
        ids = tokenizer.encode("a")
        self._bos = tokenizer.bos_token if tokenizer.bos_token and ids[0] == tokenizer.bos_token_id else ""
        adds_eos = tokenizer.eos_token and ids[-1] == tokenizer.eos_token_id
        self._eos = tokenizer.eos_token if adds_eos and for_encoder else ""
        self._compiled: dict[str, JinjaTemplate] = {}  # by source
        self.traits = TemplateTraits(partial(self._render_sample, self._tool_source))

    def render(self, messages: Sequence[Message], opening: str, today: date, escape: Escape, options: Options) -> str:
        """The prompt for a reply to `messages` that begins with `opening`."""
        if self.for_encoder:
            opening = ""
        image = IMAGE if self.image_text else "[image]"
        if self.source == RAW:
            return self.framed(escape("".join(map(text_of, messages)) + opening))
        entries = [entry_for(message, escape, image) for message in messages]
        entries = with_preamble(entries, escape(list(self._preamble)))
        text = self._render_entries(with_tool_names(entries), today, escape, options)
        if self.image_text and text.count(self.image_text) < sum(each["content"].count(IMAGE) for each in entries):
            # The template has no place for an image, at least in such a message as a tool's result.
            entries = [each | {"content": each["content"].replace(IMAGE, self.image_text)} for each in entries]
            text = self._render_entries(with_tool_names(entries), today, escape, options)
        if self.source in (PLAIN, FOR_ENCODER):
            text = self.framed(text)
        format = self.format
        text = text.removesuffix(format.prompted)
        if (opening or is_switched_off(options)) and format.opens_reasoning(text):
            text += format.reasoning_end + ("" if format.content[0] else "\n\n")
        elif opening and not opening[0].isspace():
            text += self.space_before_reply
        return f"{text}{format.content[0]}{escape(opening, generated=True)}" if opening else text

    def framed(self, text: str) -> str:
        """With the tokens that the tokenizer would put around it, which a model's own template writes itself."""
        return f"{self._bos}{text.removeprefix(self._bos)}{self._eos}"

    def check(self, options: Options) -> None:
        """Refuse what would have no effect on the prompt."""
        if options.tools and self.source == RAW:
            raise bad_option("unsupported", "tools", "the server has no chat template (--chat-template raw)")
        known = self.known_arguments(options.template_args or {})
        for name in options.template_args or ():
            if name not in known:
                reason = f"the chat template takes no such argument{suggestion(name, self.variables)}"
                raise bad_option("unsupported", f"template_args.{name[:64]}", reason)

    def known_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Those that have an effect. Any template's reasoning can be switched off."""
        return {
            name: value
            for name, value in arguments.items()
            if name in self.variables or (name == SWITCH and value is False)
        }

    @cached_property
    def own_format(self) -> ReplyFormat | None:
        """None if the template has no markup for calls, or one that the server does not know."""
        return detect_format(self._tool_source, self.traits)

    @cached_property
    def format(self) -> ReplyFormat:
        return self.own_format or fallback_format(self.text)

    @cached_property
    def has_reasoning(self) -> bool:
        return self.format.reasoning[0].strip() in self.text

    @cached_property
    def thinking(self) -> ThinkingControls:
        return ThinkingControls(self.text, self.variables, partial(self._render_sample, self.source))

    def needs_tool_instructions(self, options: Options) -> bool:
        """Whether the server teaches the model the markup of `format`, which is not its own.

        It does if the template ignores tools, if nothing could parse the template's markup, or if calls must be strict
        and no grammar knows that markup.
        """
        can_parse_calls = self.traits.takes_tools and bool(self.response_template)
        return not self.own_format and (not can_parse_calls or is_strict(options))

    def asks_for_format(self, options: Options) -> bool:
        """Whether the model will write its calls as `format` has them."""
        return bool(self.own_format) or self.needs_tool_instructions(options)

    @cached_property
    def space_before_reply(self) -> str:
        """The whitespace between the generation prompt and a past reply, such as Llama 2's space after `[/INST]`."""
        if self.source == RAW or self.for_encoder:
            return ""
        render = partial(self._render_sample, self.source)
        prompt, history = render([QUESTION]), render([QUESTION, ANSWER, QUESTION])
        between = history.removeprefix(prompt).partition(ANSWER["content"])[0]
        return between if between.isspace() else ""

    @cached_property
    def variables(self) -> set[str]:
        """The names that the template reads, less those that the server and transformers give it."""
        environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
        source = re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", self.text)
        reserved = {*inspect.signature(self._tokenizer.apply_chat_template).parameters} - {"documents"}
        names = {node.name for node in environment.parse(source).find_all(jinja2.nodes.Name) if node.ctx == "load"}
        return names - reserved - RESERVED_NAMES - set(self._tokenizer.special_tokens_map) - set(environment.globals)

    def _render_entries(self, entries: TemplateMessages, today: date, escape: Escape, options: Options) -> str:
        """Try the messages as they are, then with alternating roles, then also without a system role."""
        failures, arguments = [], escape(options.template_args or {})
        # Sorted, because some clients' order changes with every request, which would void the cached prefix.
        all_tools = escape([tool.given() for tool in sorted(options.tools or (), key=lambda tool: tool.function.name)])
        for messages, tools in self._with_tools(entries, all_tools, options):
            adapted = self.traits.adapt(messages)
            for keep_system in (None, True, False):
                attempt = adapted if keep_system is None else alternating(adapted, keep_system=keep_system)
                try:
                    source = self.source if tools is None else self._tool_source
                    return self._apply(source, attempt, today, tools=tools, **arguments)
                except TEMPLATE_ERRORS as error:
                    failures.append(first_line(error))
        raise Refusal("invalid", f"messages: the chat template refused them: {failures[0]}", field="messages")

    def _with_tools(
        self, entries: TemplateMessages, tools: list[dict[str, Any]], options: Options
    ) -> Iterator[tuple[TemplateMessages, list[dict[str, Any]] | None]]:
        """The ways to give the template these tools, the best first: as the messages, and its `tools`."""
        teaches = bool(tools) and self.needs_tool_instructions(options)
        # With `tool_choice: none`, the tools are shown only if a grammar can stop the model from calling them.
        shows_tools = bool(tools) and (options.may_call or self.asks_for_format(options))
        if any("tool_calls" in entry for entry in entries):
            has_tool_source = shows_tools or self.source == self._tool_source
            if teaches or not (has_tool_source and self.traits.sample_call):
                entries = with_calls_as_text(entries, self.format.calls)
        if not shows_tools:
            yield entries, None
        elif teaches:
            entries = with_results_as_text(entries, nudge=not self.traits.takes_tools)
            yield with_tools_as_text(entries, tools, self.format.calls), None
        elif self.traits.takes_tools:
            yield entries, tools
            yield entries, list(map(with_every_field, tools))
        if shows_tools and self.own_format:  # the template has no place for tools, or fails on their schemas
            yield with_tools_as_text(entries, tools, self.format.calls), []

    def _render_sample(self, source: str, messages: TemplateMessages, **arguments: Any) -> str:
        try:
            return "" if source == RAW else self._apply(source, messages, date.today(), **arguments)
        except TEMPLATE_ERRORS:
            return ""

    @cached_property
    def _needs_content_parts(self) -> bool:
        """Whether it loses a text that is given as a string, as SmolVLM's does. Others mangle some lists of parts."""

        def shows(message: dict[str, Any]) -> bool:
            with suppress(*TEMPLATE_ERRORS):
                return bool(QUESTION["content"] in self._apply_as_given(self.source, [message], date.today()))
            return False

        return not shows(QUESTION) and shows(with_content_parts(QUESTION))

    def _apply(self, source: str, messages: TemplateMessages, today: date, /, **arguments: Any) -> str:
        if self._needs_content_parts or self.image_text:
            messages = [
                with_content_parts(each) if self._needs_content_parts or has_image(each) else each for each in messages
            ]
        return self._apply_as_given(source, messages, today, **arguments)

    def _apply_as_given(self, source: str, messages: TemplateMessages, today: date, /, **arguments: Any) -> str:
        uses_date = "strftime_now" in source
        if source not in self._compiled:
            self._compiled[source] = JinjaTemplate(FIXED_CLOCK + source if uses_date else source)
        variables = {
            **self._tokenizer.special_tokens_map,
            "warmchat_date": date_codes(today) if uses_date else [],
            "add_generation_prompt": True,
            **tool_variables(source, arguments.get("tools"), today),
            **arguments,
        }
        return self._compiled[source].render(messages, variables)
