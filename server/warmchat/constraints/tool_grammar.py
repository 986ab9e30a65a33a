"""Writes the grammar, in llguidance's Lark, that a turn's schema and tools call for."""

import json
from typing import Any

from warmchat.output.parsers.markup import CALL, END_THINK, THINK, call_parts
from warmchat.protocol.options import Options
from warmchat.protocol.tools import Tool

MAX_CALLS = 16
ANYTHING = "/(?s:.*)/"
# Allow only the JSON layout that chat templates write. The model then cannot loop on whitespace, and a call has the
# same tokens in the next prompt, so its KV is reused.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_OBJECT = {"type": "object"}
PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': LAYOUT})}"


def _arguments(tool: Tool) -> dict[str, Any]:
    """The schema of a tool's arguments.

    Unnamed arguments are forbidden, where the schema can be satisfied without them.
    """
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
    if options.allowed_tools:
        tools = [tool for tool in tools if tool.function.name in options.allowed_tools]
    rules = ["call: " + " | ".join(f"call_{index}" for index in range(len(tools)))]
    for index, tool in enumerate(tools):
        before, after = map(json.dumps, call_parts(tool.function.name))
        schema = _arguments(tool) if options.must_call or tool.function.strict else ANY_OBJECT
        rules += [f"call_{index}: {before} arguments_{index} {after}", f"arguments_{index}: {_json(schema)}"]
    return rules


def is_strict(options: Options) -> bool:
    """Whether optional tool calls must follow a grammar too."""
    return bool(options.allowed_tools) or any(tool.function.strict for tool in options.tools or ())


def has_inexact_number(options: Options) -> bool:
    """Whether a `const` or `enum` has an integer beyond 2^53, which llguidance would round to a double."""

    def contains(value: Any, is_literal: bool) -> bool:
        if isinstance(value, dict):
            return any(contains(item, is_literal or key in ("const", "enum")) for key, item in value.items())
        if isinstance(value, list):
            return any(contains(item, is_literal) for item in value)
        return is_literal and isinstance(value, int) and abs(value) > 2**53

    enforced = [tool.function for tool in options.tools or () if options.must_call or tool.function.strict]
    return contains([options.json_schema, *(function.parameters for function in enforced)], False)


def is_fully_structured(options: Options) -> bool:
    """Whether the reply is only JSON or tool calls, with no free text."""
    return options.must_call or options.json_schema is not None


def structured_reply(options: Options, *, thinking: bool, may_think: bool, parallel: bool) -> str:
    """The grammar for a reply that is only JSON or tool calls, after any reasoning."""
    bodies, rules = [], []
    if options.may_call:
        calls = f'"{CALL}" call'
        if parallel and not isinstance(options.tool_choice, dict):
            calls += f' ("\\n{CALL}" call){{0,{MAX_CALLS - 1}}}'
        bodies.append(calls)
        rules += _call_rules(options)
    if options.json_schema is not None:
        bodies.append("answer")
        rules.append(f"answer: {_json(options.json_schema)}")
    thought = 'thought "\\n"{0,2}'
    if thinking:
        start = thought
    elif may_think:
        start = f'(" " | "{THINK}" {thought})?'
    else:
        start = '" "?'
    return "\n".join([f"start: {start} ({' | '.join(bodies)})", f'thought[lazy]: {ANYTHING} "{END_THINK}"', *rules])


def text_and_calls(options: Options) -> str:
    """The grammar for free text in which each opening tag begins a valid call.

    With `tool_choice: none`, the tag is forbidden.
    """
    rules = [f"TEXT: {ANYTHING} & ~/(?s:.*){CALL}(?s:.*)/"]
    if not options.may_call:
        return "\n".join(["start: TEXT", *rules])
    return "\n".join(["start: (lead call)* TEXT", f'lead[lazy]: {ANYTHING} "{CALL}"', *rules, *_call_rules(options)])
