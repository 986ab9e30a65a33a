"""Writes messages out as the text that the model reads."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2

from warmchat.errors import StartupError, first_line
from warmchat.protocol.codecs import cleaned
from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import Message, text_of

DEEPEST_ARGUMENTS = 32
RAW = "raw"
PLAIN = (
    "{% for message in messages %}"
    "{% if message.role == 'assistant' %}### Assistant: {% elif message.role != 'system' %}### Human: {% endif %}"
    "{{ message.content }}{{ '\\n' }}"
    "{% endfor %}### Assistant:"
)
PLAIN_STOPS = ("\n### Human:", "\n### Assistant:", "### Human:", "### Assistant:")

# transformers gives templates the real clock and lets no function of ours in, so a macro takes the clock's name.
FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set result = namespace(text=format) %}"
    "{% for code, value in warmchat_date %}{% set result.text = result.text.replace(code, value) %}{% endfor %}"
    "{{ result.text }}{% endmacro %}\n"
)

Turns = list[dict[str, Any]]


def _source(tokenizer: Any, given: str | None) -> str:
    if given is None:
        return tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN
    if given == RAW or "{{" in given:
        return given
    try:
        data = Path(given).expanduser().read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"--chat-template: cannot read {given}: {first_line(error)}") from error
    if "{{" not in text:
        raise StartupError(f"--chat-template: {given} is not a Jinja template, as it has no {{{{ ... }}}}")
    return text


def _date_codes(day: date) -> list[tuple[str, str]]:
    codes = [(f"%{letter}", day.strftime(f"%{letter}")) for letter in "aAbBcCdDeFGHIjmMpRSTuUVwWxXyYzZ"]
    unpadded = [(f"%-{code[1]}", value.lstrip("0 ") or "0") for code, value in codes]
    return [("%%", "\0"), *codes, *unpadded, ("\0", "%")]


def _for_template(message: Message) -> dict[str, Any]:
    turn: dict[str, Any] = {"role": message["role"], "content": text_of(message)}
    if "reasoning" in message:
        turn["reasoning_content"] = message["reasoning"]
    if "tool_call_id" in message:
        turn["tool_call_id"] = message["tool_call_id"]
    for call in message.get("tool_calls", ()):
        function = dict(call["function"])
        with suppress(ValueError, RecursionError, Refusal):  # templates expect an object
            function = cleaned(function | {"arguments": json.loads(call["function"]["arguments"])}, DEEPEST_ARGUMENTS)
        turn.setdefault("tool_calls", []).append({**call, "function": function})
    return turn


def _alternating(turns: Turns, *, keep_system: bool) -> Turns:
    """For templates that insist on user and assistant in turn, which an empty reply would break for good."""
    merged: Turns = []
    for turn in turns:
        role = "user" if turn["role"] == "system" and not keep_system else turn["role"]
        if role == "assistant" and (not merged or merged[-1]["role"] == "system"):
            merged.append({"role": "user", "content": ""})
        if merged and merged[-1]["role"] == role != "tool":
            merged[-1] = {**turn, "role": role, "content": f"{merged[-1]['content']}\n\n{turn['content']}"}
        else:
            merged.append({**turn, "role": role})
    return merged


class Template:
    def __init__(self, tokenizer: Any, given: str | None) -> None:
        self._tokenizer = tokenizer
        self.source = _source(tokenizer, given)
        self.stops = PLAIN_STOPS if self.source == PLAIN else ()
        adds_bos = tokenizer.bos_token and tokenizer.encode("a")[0] == tokenizer.bos_token_id
        self._bos = tokenizer.bos_token if adds_bos and self.source in (PLAIN, RAW) else ""

    def render(self, messages: Sequence[Message], opening: str, today: date, escape: Callable[..., Any]) -> str:
        """The prompt for a reply to `messages` that begins with `opening`."""
        if self.source == RAW:
            return f"{self._bos}{escape(''.join(map(text_of, messages)) + opening)}"
        turns = [escape(_for_template(message), generated=message["role"] == "assistant") for message in messages]
        space = self._space_before_reply if opening[:1].strip() else ""
        return f"{self._bos}{self._apply(turns, today)}{space}{escape(opening, generated=True)}"

    @cached_property
    def _space_before_reply(self) -> str:
        """What history has between the end of a prompt and its reply, as Llama 2 has after `[/INST]`."""
        question, answer = {"role": "user", "content": "question"}, {"role": "assistant", "content": "ANSWER"}
        prompt, history = (self._apply(turns, date.today()) for turns in ([question], [question, answer, question]))
        between = history.removeprefix(prompt).partition("ANSWER")[0]
        return between if between.isspace() else ""

    def _apply(self, turns: Turns, today: date) -> str:
        failures, dated = [], "strftime_now" in self.source
        for keep_system in (None, True, False):
            try:
                rendered: str = self._tokenizer.apply_chat_template(
                    turns if keep_system is None else _alternating(turns, keep_system=keep_system),
                    chat_template=FIXED_CLOCK + self.source if dated else self.source,
                    add_generation_prompt=True,
                    tokenize=False,
                    warmchat_date=_date_codes(today) if dated else [],
                )
            except (jinja2.TemplateError, TypeError, ValueError, LookupError, RecursionError) as error:
                failures.append(first_line(error))
            else:
                return rendered
        raise Refusal("invalid", f"messages: the chat template refused them: {failures[0]}", field="messages")
