"""Renders messages with the chat template."""

import inspect
import re
from collections.abc import Sequence
from datetime import date
from functools import cached_property, partial
from typing import Any

import jinja2

from warmchat.constraints.tool_grammar import is_strict
from warmchat.errors import first_line
from warmchat.output.parsers.markup import CALL, END_THINK, opens_reasoning
from warmchat.prompt.template_messages import (
    IMAGE,
    Escape,
    TemplateMessages,
    alternating,
    content_of,
    for_template,
    with_content_parts,
)
from warmchat.prompt.template_sources import (
    FIXED_CLOCK,
    FOR_ENCODER,
    PLAIN,
    PLAIN_STOPS,
    RAW,
    date_codes,
    find_source,
)
from warmchat.prompt.tool_text import with_calls_as_text, with_tools_as_text
from warmchat.protocol.errors import Refusal, bad_option
from warmchat.protocol.messages import Message, text_of
from warmchat.protocol.model import suggestion
from warmchat.protocol.options import Options

SAMPLE_MESSAGE = {"role": "user", "content": "question"}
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
    def __init__(self, tokenizer: Any, given: str | None, *, for_encoder: bool = False) -> None:
        """A template `for_encoder` renders an encoder-decoder model's input, and leaves out the reply's opening."""
        self._tokenizer, self.for_encoder = tokenizer, for_encoder
        self.takes_images = False  # whether the model takes images, which is known once it has loaded
        self.source = find_source(tokenizer, given, FOR_ENCODER if for_encoder else PLAIN)
        has_named_templates = given is None and isinstance(tokenizer.chat_template, dict)
        self._tool_source = tokenizer.chat_template.get("tool_use", self.source) if has_named_templates else self.source
        self.text = self.source + self._tool_source  # in which to look for control tokens
        self.stops = PLAIN_STOPS if self.source == PLAIN else ()
        ids = tokenizer.encode("a")
        adds_bos = tokenizer.bos_token and ids[0] == tokenizer.bos_token_id
        self._bos = tokenizer.bos_token if adds_bos and self.source in (PLAIN, RAW, FOR_ENCODER) else ""
        adds_eos = tokenizer.eos_token and ids[-1] == tokenizer.eos_token_id
        self._eos = tokenizer.eos_token if adds_eos and self.source in (RAW, FOR_ENCODER) and for_encoder else ""

    def render(self, messages: Sequence[Message], opening: str, today: date, escape: Escape, options: Options) -> str:
        """The prompt for a reply to `messages` that begins with `opening`."""
        if self.for_encoder:
            opening = ""
        image = IMAGE if self.takes_images else "[image]"
        if self.source == RAW:
            joined = "".join(map(text_of, messages))
            return f"{self._bos}{escape(joined + opening)}{self._eos}"
        entries = []
        for message in messages:
            escape_message = partial(escape, generated=message["role"] == "assistant")
            content = content_of(message, escape_message, image)
            entries.append(escape_message(for_template(message)) | {"content": content})
        arguments, source = escape(options.template_args or {}), self.source
        tools = escape([tool.given() for tool in options.tools or ()])
        if tools and self.needs_tool_instructions(options):
            entries = with_tools_as_text(entries, tools, nudge=not self._takes_tools)
        elif tools and (options.may_call or self.uses_call_tags(options)):
            # With `tool_choice: none`, the tools are shown only if a grammar can stop the model from calling them.
            arguments, source = arguments | {"tools": tools}, self._tool_source
        if "tool_calls" not in source:
            entries = with_calls_as_text(entries)
        text = f"{self._bos}{self._apply(entries, today, source, arguments)}{self._eos}"
        if opening and opens_reasoning(text):
            return f"{text}\n{END_THINK}\n\n{escape(opening, generated=True)}"
        if opening and not opening[0].isspace():
            text += self.space_before_reply
        return f"{text}{escape(opening, generated=True)}"

    def check(self, options: Options) -> None:
        """Refuse what would have no effect on the prompt."""
        if options.tools and self.source == RAW:
            raise bad_option("unsupported", "tools", "the server has no chat template (--chat-template raw)")
        for name in options.template_args or ():
            if name not in self.variables:
                reason = f"the chat template takes no such argument{suggestion(name, self.variables)}"
                raise bad_option("unsupported", f"template_args.{name[:64]}", reason)

    def needs_tool_instructions(self, options: Options) -> bool:
        """Whether the server describes the tools in the system prompt, in place of the template.

        It does if the template ignores tools, or if calls must be strict and the template's markup is not `<tool_call>`
        JSON, which is the only one that our grammars enforce.
        """
        return not self._takes_tools or (is_strict(options) and not self._has_tags)

    def uses_call_tags(self, options: Options) -> bool:
        """Whether the prompt asks for calls as JSON in `<tool_call>` tags."""
        return self._has_tags or self.needs_tool_instructions(options)

    @cached_property
    def space_before_reply(self) -> str:
        """The whitespace between the generation prompt and a past reply, such as Llama 2's space after `[/INST]`."""
        if self.source == RAW or self.for_encoder:
            return ""
        answer = {"role": "assistant", "content": "ANSWER"}
        prompt, history = (
            self._render_sample(entries) for entries in ([SAMPLE_MESSAGE], [SAMPLE_MESSAGE, answer, SAMPLE_MESSAGE])
        )
        between = history.removeprefix(prompt).partition("ANSWER")[0]
        return between if between.isspace() else ""

    @property
    def _has_tags(self) -> bool:
        return CALL in self._tool_source and not re.search("<function=|<arg_key>", self._tool_source)

    @cached_property
    def _takes_tools(self) -> bool:
        function = {"name": "NAME", "description": "", "parameters": {"type": "object", "properties": {}}}
        tools = [{"type": "function", "function": function}]
        return self.source != RAW and "NAME" in self._render_sample([SAMPLE_MESSAGE], self._tool_source, tools=tools)

    @cached_property
    def variables(self) -> set[str]:
        """The names that the template reads, less those that the server and transformers give it."""
        environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
        source = re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", self.text)
        reserved = {*inspect.signature(self._tokenizer.apply_chat_template).parameters} - {"documents"}
        names = {node.name for node in environment.parse(source).find_all(jinja2.nodes.Name) if node.ctx == "load"}
        return names - reserved - RESERVED_NAMES - set(self._tokenizer.special_tokens_map) - set(environment.globals)

    def _render_sample(self, entries: TemplateMessages, source: str | None = None, **arguments: Any) -> str:
        try:
            return self._apply(entries, date.today(), source or self.source, arguments)
        except Refusal:
            return ""

    def _apply(self, entries: TemplateMessages, today: date, source: str, arguments: dict[str, Any]) -> str:
        """Try the messages as they are, then with alternating roles, then also without a system role."""
        failures, uses_date = [], "strftime_now" in source
        for keep_system in (None, True, False):
            attempt = entries if keep_system is None else alternating(entries, keep_system=keep_system)
            try:
                rendered: str = self._tokenizer.apply_chat_template(
                    list(map(with_content_parts, attempt)) if self.takes_images else attempt,
                    chat_template=FIXED_CLOCK + source if uses_date else source,
                    add_generation_prompt=True,
                    tokenize=False,
                    warmchat_date=date_codes(today) if uses_date else [],
                    **arguments,
                )
            except TEMPLATE_ERRORS as error:
                failures.append(first_line(error))
            else:
                return rendered
        raise Refusal("invalid", f"messages: the chat template refused them: {failures[0]}", field="messages")
