"""The pieces of a grammar in llguidance's Lark."""

import json
import re
from typing import Any

from warmchat.output.formats.markup import PLACEHOLDER

ANYTHING = "/(?s:.*)/"
# Allow only the JSON layout that chat templates write. The model then cannot loop on whitespace, and a call has the
# same tokens in the next prompt, so its KV is reused.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_LAYOUT = {"whitespace_pattern": r"[ \t\r\n]{1,40}"}
PLACEHOLDERS = {"$id": "/[A-Za-z0-9]{9}/", "$index": "/[0-9]{1,4}/", "$type": "/[a-z]{4,7}/"}


class Rules:
    """Gives each expression a name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[str, str] = {}

    def add(self, expression: str, *, is_lazy: bool = False) -> str:
        """A lazy rule ends as soon as it can."""
        return self._named(f"{'[lazy]' if is_lazy else ''}: {expression}", "rule")

    def add_terminal(self, expression: str) -> str:
        return self._named(f": {expression}", "TERMINAL")

    def reserve(self) -> str:
        """A name for a rule that may refer to itself. `define` must follow."""
        self._lines.append("")
        return f"rule_{len(self._lines)}"

    def define(self, name: str, expression: str) -> None:
        self._lines.append(f"{name}: {expression}")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *filter(None, self._lines)])

    def _named(self, definition: str, kind: str) -> str:
        if (key := kind + definition) not in self._names:
            self._names[key] = f"{kind}_{len(self._lines) + 1}"
            self._lines.append(self._names[key] + definition)
        return self._names[key]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def json_expression(schema: dict[str, Any], layout: dict[str, Any] = LAYOUT) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': layout})}"


def without(text: str) -> str:
    """For a terminal: any text that does not contain this one."""
    return f"{ANYTHING} & ~({ANYTHING} {literal(text)} {ANYTHING})"


def markup_expression(markup: str, *, has_loose_newlines: bool) -> str:
    """Models that share a markup of tags differ in the newlines between them, so those are left to the model."""
    expressions = []
    for part in PLACEHOLDER.split(markup):
        if part in PLACEHOLDERS:
            expressions.append(PLACEHOLDERS[part])
        elif has_loose_newlines:
            expressions += ['"\\n"?' if each == "\n" else literal(each) for each in re.split("(\n)", part)]
        else:
            expressions.append(literal(part))
    return " ".join(filter(None, expressions))
