"""Finds what a grammar cannot enforce in a JSON schema, and makes a schema without it."""

import json
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher

from warmchat.constraints.fixed_text import fixed_text_problem
from warmchat.constraints.lark import json_expression
from warmchat.protocol.tools import Tool

ANY_OBJECT = {"type": "object"}
PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}
# Keywords whose values are schemas: one, a list of them, or an object of them.
ONE, LISTED = ("items", "additionalProperties", "additionalItems"), ("anyOf", "oneOf", "allOf", "prefixItems", "items")
NAMED = ("properties", "patternProperties", "$defs", "definitions")
ALWAYS_ENFORCED = {"type", "required", "title", "description", "default", "properties", "$defs", "definitions"}

Schema = dict[str, Any]


def arguments_schema(tool: Tool) -> Schema:
    """Unnamed arguments are forbidden, where the schema can be satisfied without them."""
    schema = ANY_OBJECT | (tool.function.parameters or {"properties": {}})
    named, required = schema.get("properties"), schema.get("required", [])
    is_plain = schema.keys() <= PLAIN_KEYWORDS and isinstance(named, dict) and isinstance(required, list)
    if is_plain and all(isinstance(name, str) and name in schema["properties"] for name in required):
        return schema | {"additionalProperties": False}
    return schema


def obstacle(schema: Schema) -> str | None:
    """Why the schema cannot be enforced, naming a keyword if one is to blame."""
    if _has_inexact_number(schema, is_literal=False):
        return "it has an integer beyond 2^53"  # which llguidance would round
    if not (error := _error(schema)):
        return None
    dropped: list[str] = []
    _without_obstacles(schema, "", dropped)
    return f"{dropped[0][:200]}: {error}" if dropped else error


def loosened(schema: Schema) -> Schema:
    """As much of the schema as can be enforced. It allows all that the schema does."""
    if not obstacle(schema):
        return schema
    loose: Schema = _without_obstacles(schema, "", [])
    if not obstacle(loose):
        return loose
    return {"type": schema["type"]} if schema.get("type") in ("object", "array") else {}


def _error(schema: Schema) -> str:
    """The first line of llguidance's complaint."""
    if problem := fixed_text_problem(schema):
        return problem
    error = LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f"start: {json_expression(schema)}"))
    return error.strip().partition("\n")[0].rpartition("JSON schema: ")[2].rstrip(":")[:200]


def _has_inexact_number(value: Any, *, is_literal: bool) -> bool:
    if isinstance(value, dict):
        return any(
            _has_inexact_number(item, is_literal=is_literal or key in ("const", "enum")) for key, item in value.items()
        )
    if isinstance(value, list):
        return any(_has_inexact_number(item, is_literal=is_literal) for item in value)
    return is_literal and isinstance(value, int) and abs(value) > 2**53


def _without_obstacles(schema: Any, place: str, dropped: list[str]) -> Any:
    if not isinstance(schema, dict):
        return schema
    kept = {keyword: _subschemas(keyword, value, place, dropped) for keyword, value in schema.items()}
    for keyword in list(_obstacles(schema)):
        dropped.append(f"`{keyword}` at {place or 'its top'}")
        value = kept.pop(keyword)
        if keyword == "oneOf":
            kept.setdefault("anyOf", value)
        elif keyword == "patternProperties":  # or the keys that it allowed would be forbidden
            kept.pop("additionalProperties", None)
    return kept


def _subschemas(keyword: str, value: Any, place: str, dropped: list[str]) -> Any:
    place = f"{place}/{keyword}"
    if keyword in NAMED and isinstance(value, dict):
        return {name: _without_obstacles(each, f"{place}/{name}", dropped) for name, each in value.items()}
    if keyword in LISTED and isinstance(value, list):
        return [_without_obstacles(each, f"{place}/{index}", dropped) for index, each in enumerate(value)]
    return _without_obstacles(value, place, dropped) if keyword in ONE else value


def _obstacles(schema: Schema) -> Iterator[str]:
    """Each keyword is tried alone, with nothing in the schemas under it."""
    for keyword, value in schema.items():
        if keyword in (*ALWAYS_ENFORCED, *ONE, "anyOf", "allOf", "prefixItems"):
            continue
        alone = {keyword: dict.fromkeys(value, True) if keyword in NAMED and isinstance(value, dict) else value}
        if keyword in ("minProperties", "maxProperties") and isinstance(named := schema.get("properties"), dict):
            alone |= {"properties": dict.fromkeys(named, True), "required": schema.get("required", [])}
        is_local_reference = keyword == "$ref" and json.dumps(value).startswith('"#')
        if not is_local_reference and (_error(alone) or _has_inexact_number(alone, is_literal=False)):
            yield keyword
