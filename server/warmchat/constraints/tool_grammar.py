"""Writes the grammar, in llguidance's Lark, that a turn's schema and tools call for."""

import json
from typing import Any

from warmchat.output.parsers.markup import CALL, END_THINK, THINK, call_parts
from warmchat.protocol.options import Options
from warmchat.protocol.tools import Tool

MOST_CALLS = 16
ANYTHING = "/(?s:.*)/"
# One layout, and the one that templates write: a model cannot lose its way in whitespace, and its calls stay cached.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_OBJECT = {"type": "object"}
PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': LAYOUT})}"


def _arguments(tool: Tool) -> dict[str, Any]:
    """Arguments that the schema does not name are left out, where that still satisfies it."""
    schema = ANY_OBJECT | (tool.function.parameters or {"properties": {}})
    named, required = schema.get("properties"), schema.get("required", [])
    is_plain = schema.keys() <= PLAIN_KEYWORDS and isinstance(named, dict) and isinstance(required, list)
    if is_plain and all(isinstance(name, str) and name in schema["properties"] for name in required):
        return schema | {"additionalProperties": False}
    return schema


def _call_rules(options: Options) -> list[str]:
    """The rule `call`, which follows an opening tag."""
    chosen = options.tool_choice["function"]["name"] if isinstance(options.tool_choice, dict) else None
    tools = [tool for tool in options.tools or () if chosen in (None, tool.function.name)]
    tools = [tool for tool in tools if tool.function.name in (options.allowed_tools or [tool.function.name])]
    rules = ["call: " + " | ".join(f"call_{index}" for index in range(len(tools)))]
    for index, tool in enumerate(tools):
        before, after = map(json.dumps, call_parts(tool.function.name))
        schema = _arguments(tool) if options.must_call or tool.function.strict else ANY_OBJECT
        rules += [f"call_{index}: {before} arguments_{index} {after}", f"arguments_{index}: {_json(schema)}"]
    return rules


def is_strict(options: Options) -> bool:
    """Whether even a call that the model is free not to make must follow a grammar."""
    return bool(options.allowed_tools) or any(tool.function.strict for tool in options.tools or ())


def has_inexact_number(options: Options) -> bool:
    """Whether a schema dictates an integer that llguidance, which reads numbers as doubles, would write wrongly."""

    def within(value: Any, is_dictated: bool) -> bool:
        if isinstance(value, dict):
            return any(within(item, is_dictated or key in ("const", "enum")) for key, item in value.items())
        if isinstance(value, list):
            return any(within(item, is_dictated) for item in value)
        return is_dictated and isinstance(value, int) and abs(value) > 2**53

    held = [tool.function for tool in options.tools or () if options.must_call or tool.function.strict]
    return within([options.json_schema, *(function.parameters for function in held)], False)


def is_fully_structured(options: Options) -> bool:
    """Whether the reply has no room for free text."""
    return options.must_call or options.json_schema is not None


def structured_reply(options: Options, *, thinking: bool, may_think: bool, parallel: bool) -> str:
    """For options that `is_fully_structured` holds of."""
    bodies, rules = [], []
    if options.may_call:
        more = MOST_CALLS - 1 if parallel and not isinstance(options.tool_choice, dict) else 0
        bodies.append(f'"{CALL}" call' + f' ("\\n{CALL}" call){{0,{more}}}' * bool(more))
        rules += _call_rules(options)
    if options.json_schema is not None:
        bodies.append("answer")
        rules.append(f"answer: {_json(options.json_schema)}")
    thought = 'thought "\\n"{0,2}'
    start = thought if thinking else f'(" " | "{THINK}" {thought})?' if may_think else '" "?'
    return "\n".join([f"start: {start} ({' | '.join(bodies)})", f'thought[lazy]: {ANYTHING} "{END_THINK}"', *rules])


def text_and_calls(options: Options) -> str:
    """Any text, in which each opening tag begins a valid call, or with `tool_choice: none` never appears."""
    rules = [f"TEXT: {ANYTHING} & ~/(?s:.*){CALL}(?s:.*)/"]
    if not options.may_call:
        return "\n".join(["start: TEXT", *rules])
    return "\n".join(["start: (lead call)* TEXT", f'lead[lazy]: {ANYTHING} "{CALL}"', *rules, *_call_rules(options)])
