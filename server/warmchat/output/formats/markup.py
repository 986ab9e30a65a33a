"""The description of a reply's format.

Markup is written as the model writes it, with `$name` for a tool's name, `$key` for an argument's, and `$id`, `$index`
and `$type` for words that only the model cares about. The parser takes any whitespace, or none, where there is some.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import regex

PLACEHOLDER = re.compile(r"(\$(?:name|key|id|index|type))")
PLACEHOLDER_PATTERNS = {
    "$name": r"(?P<name>[\w.:-]+)",
    "$key": r'(?P<key>[^<>"\n/][^<>"\n]*)',
    "$id": r"[\w.:-]+",
    "$index": r"\d+",
    "$type": r"(?P<type>\w+)",
}
GEMMA_QUOTE = '<|"|>'


def pattern_of(markup: str) -> str:
    """A regular expression for `markup`, less the whitespace around it."""
    parts = PLACEHOLDER.split(markup.strip())
    pattern = "".join(
        PLACEHOLDER_PATTERNS.get(part) or r"\s*".join(map(regex.escape, re.split(r"\s+", part))) for part in parts
    )
    return pattern + r"(?=[^\w.:-])" if markup.rstrip().endswith("$name") else pattern


@dataclass(frozen=True)
class Tags:
    """Arguments that each have an element of their own. Only the tool's schema tells a string from a number."""

    open: str
    close: str
    padding: str = ""  # on each side of a value
    is_nested: bool = False  # arrays and objects are elements too, and not JSON


# "json": a JSON object. "object": likewise, inside one that has the name too, whose keys may come in any order.
# "python": keyword arguments. "gemma": bare keys, and strings between GEMMA_QUOTE.
Arguments = Literal["json", "object", "python", "gemma"] | Tags


@dataclass(frozen=True)
class CallMarkup:
    """A reply's calls are `before`, then `head`, the arguments and `tail` for each, and then `after`."""

    head: str
    arguments: Arguments
    tail: str = ""
    before: str = ""
    between: str = ""
    after: str = ""
    is_single: bool = False  # a reply has one call at most
    head_pattern: str = ""  # for the parser, in place of `before` and `head`, if models vary them
    own_trigger: str = ""

    @cached_property
    def trigger(self) -> str:
        """The text that commits a model to a call. Without one, calls are bare JSON, and must begin the reply."""
        return self.own_trigger or re.split(r'\n|\$|\{"|\[$|\[\{', (self.before or self.head).lstrip())[0]


@dataclass(frozen=True)
class ReplyFormat:
    name: str
    calls: CallMarkup
    reasoning: tuple[str, str] = ("<think>", "</think>")
    after_reasoning: str = ""  # what must follow its closing tag
    content: tuple[str, str] = ("", "")  # around the content. With these, reasoning may also follow content.
    silent: tuple[str, ...] = ()  # other markup, which stands for nothing
    end_tokens: tuple[str, ...] = ()  # they end a reply, though a model's files may not say so
    other_calls: tuple[CallMarkup, ...] = ()  # parsed too, but never asked for
    prompted: str = ""  # the start of every reply, which the template writes. It is left for the model to write.
    hint: str = ""  # in a template that asks for this format, but has neither its trigger nor code to write a call

    @cached_property
    def text(self) -> str:
        """All its markup. A special token that is part of this is parsed as text."""
        parts = [*self.reasoning, self.after_reasoning, *self.content, *self.silent]
        for calls in (self.calls, *self.other_calls):
            parts += [calls.before, calls.head, calls.tail, calls.between, calls.after]
            if isinstance(calls.arguments, Tags):
                parts += [calls.arguments.open, calls.arguments.close]
        return "\0".join([*parts, GEMMA_QUOTE * (self.calls.arguments == "gemma")])

    @property
    def reasoning_end(self) -> str:
        """What the server writes to close a reasoning block."""
        close = self.reasoning[1] + self.after_reasoning
        return close if self.content[0] else f"\n{close}"

    def opens_reasoning(self, prompt: str) -> bool:
        return prompt[-128:].rstrip().endswith(self.reasoning[0].strip())
