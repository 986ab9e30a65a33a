"""Where a chat template's text comes from: the tokenizer, a flag, another model, or one of our own."""

import json
import re
from datetime import date
from pathlib import Path
from typing import Any

from warmchat.errors import StartupError, first_line

HUB_NAME = re.compile(r"\w[\w.-]*/(?!.*\.(jinja2?|j2|txt)$)\w[\w.-]*")
RAW = "raw"
PLAIN_NAME = "plain"  # asks for the template that a model without one gets
PLAIN = (
    "{% for message in messages %}"
    "{% if message.role == 'assistant' %}### Assistant: {% elif message.role != 'system' %}### Human: {% endif %}"
    "{{ message.content }}{{ '\\n' }}"
    "{% endfor %}### Assistant:"
)
PLAIN_STOPS = ("\n### Human:", "\n### Assistant:", "### Human:", "### Assistant:")

# transformers gives templates a `strftime_now` on the real clock, with no way to replace it. This macro shadows it.
FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set result = namespace(text=format) %}"
    "{% for code, value in warmchat_date %}{% set result.text = result.text.replace(code, value) %}{% endfor %}"
    "{{ result.text }}{% endmacro %}\n"
)

# flan-t5 and its like were tuned on bare instructions, so a lone question goes in as it is.
FOR_ENCODER = (
    "{% set talk = messages | selectattr('role', 'equalto', 'assistant') | list %}"
    "{% for message in messages %}"
    "{% if talk and message.role != 'system' %}{{ message.role | capitalize }}: {% endif %}"
    "{{ message.content }}{% if talk or not loop.last %}{{ '\\n' }}{% endif %}"
    "{% endfor %}{% if talk %}Assistant:{% endif %}"
)


def for_python(source: str) -> str:
    """llama.cpp's Jinja gives a list where Python's gives a generator, which `tojson` refuses."""
    return re.sub(r"(\|\s*(?:map|selectattr|rejectattr)\([^()]*\))(\s*\|\s*tojson)", r"\1 | list\2", source)


def tool_variables(source: str, tools: list[dict[str, Any]] | None, today: date) -> dict[str, str]:
    """FireFunction's template takes its tools as text, with the date, and fails without them."""
    if "+ functions" not in source or "+ datetime" not in source:
        return {}
    functions = json.dumps([tool["function"] for tool in tools or ()], indent=4, ensure_ascii=False)
    return {"functions": functions, "datetime": today.strftime("%b %d %Y")}


def find_source(tokenizer: Any, given: str | None, fallback: str) -> str:
    if given is None:
        return tokenizer.get_chat_template() if tokenizer.chat_template else fallback
    if given == PLAIN_NAME:
        return fallback
    if given == RAW or "{{" in given:
        return given
    path = Path(given).expanduser()
    try:
        if path.is_dir() or (HUB_NAME.fullmatch(given) and not path.exists()):
            return _template_of_model(given, path)
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"--chat-template: cannot read {given}: {first_line(error)}") from error
    if "{{" not in text:
        raise StartupError(f"--chat-template: {given} is not a Jinja template, as it has no {{{{ ... }}}}")
    return text


def _template_of_model(name: str, path: Path) -> str:
    """Another model's template, from its folder or its Hub repository."""
    from warmchat.models.files.hub import fetch_template_files  # here, as these import torch
    from warmchat.models.tokenizer.loading import template_in

    try:
        found = template_in(path if path.is_dir() else fetch_template_files(name))
    except StartupError as error:
        raise StartupError(f"--chat-template: {name} is not a file, and {error}") from error
    if not (template := found.get("default") if isinstance(found, dict) else found):
        raise StartupError(f"--chat-template: the model {name} has no chat template")
    return template


def date_codes(day: date) -> list[tuple[str, str]]:
    """The replacements with which `FIXED_CLOCK` formats `day`, in order."""
    codes = [(f"%{letter}", day.strftime(f"%{letter}")) for letter in "aAbBcCdDeFGHIjmMpRSTuUVwWxXyYzZ"]
    unpadded = [(f"%-{code[1]}", value.lstrip("0 ") or "0") for code, value in codes]
    return [("%%", "\0"), *codes, *unpadded, ("\0", "%")]
