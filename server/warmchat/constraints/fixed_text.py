"""Limits the text that a schema leaves no choice in. llguidance walks all of it at once, on the engine's thread."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

MAX_FIXED_BYTES = 8192  # in one `const`, `enum` value, property name or `pattern`
MAX_TOTAL_BYTES = 32_768  # in all the required parts of one value
MAX_DEPTH = 100  # of the schemas and references that are followed
PATTERN_PART = re.compile(r"\\[pPx]\{[^}]*\}|\\.|\[(?:\\.|[^\]\\])*\]|\{(\d{1,30})(?:,\d*)?\}|.", re.DOTALL)


Schema = dict[str, Any]


def fixed_text_problem(schema: Schema) -> str | None:
    """Why the schema has too much fixed text, or None."""
    totals = _FixedBytes(schema)
    for part in _objects_in(schema):
        if _longest_literal(part) > MAX_FIXED_BYTES:
            return f"it asks for over {MAX_FIXED_BYTES} bytes of fixed text"
        if totals.of(part) > MAX_TOTAL_BYTES:
            return f"its required items and properties have over {MAX_TOTAL_BYTES} bytes of fixed text"
    return None


def _objects_in(value: Any) -> Iterator[Schema]:
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _objects_in(item)


def _keyword(schema: Schema, name: str, kind: type) -> Any:
    """Its value, or the empty one of its kind. The schema has not been validated yet."""
    return schema[name] if isinstance(schema.get(name), kind) else kind()


def _size(literal: Any) -> int:
    return len(json.dumps(literal, ensure_ascii=False).encode())


def _longest_literal(schema: Schema) -> int:
    literals = [schema.get("const"), *_keyword(schema, "enum", list), *_keyword(schema, "properties", dict)]
    return max(*map(_size, literals), _shortest_match(_keyword(schema, "pattern", str)))


class _FixedBytes:
    """Adds up the literals that every value of a schema has. `minItems` and references can multiply a short one."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._known: dict[int, int] = {}  # by the schema's `id`

    def of(self, schema: Any, depth: int = 0) -> int:
        if not isinstance(schema, dict) or depth > MAX_DEPTH:
            return 0
        if id(schema) not in self._known:
            self._known[id(schema)] = 0  # which a reference to itself gets
            self._known[id(schema)] = min(self._count(schema, depth + 1), MAX_TOTAL_BYTES + 1)
        return self._known[id(schema)]

    def _count(self, schema: Schema, depth: int) -> int:
        literals = [schema["const"]] if "const" in schema else _keyword(schema, "enum", list)
        if literals and all(each == literals[0] for each in literals):
            return _size(literals[0])
        alternatives = [*_keyword(schema, "anyOf", list), *_keyword(schema, "oneOf", list)]
        combined = [self._target(_keyword(schema, "$ref", str)), *_keyword(schema, "allOf", list)]
        return max(
            _shortest_match(_keyword(schema, "pattern", str)),
            min((self.of(each, depth) for each in alternatives), default=0),
            sum(self.of(each, depth) for each in combined),
            self._in_items(schema, depth),
            self._in_properties(schema, depth),
        )

    def _in_items(self, schema: Schema, depth: int) -> int:
        count: int = _keyword(schema, "minItems", int)
        first = (_keyword(schema, "prefixItems", list) or _keyword(schema, "items", list))[:count]
        later = self.of(schema.get("additionalItems") or schema.get("items"), depth)
        return sum(self.of(each, depth) for each in first) + (count - len(first)) * later

    def _in_properties(self, schema: Schema, depth: int) -> int:
        named, others = _keyword(schema, "properties", dict), schema.get("additionalProperties")
        required = {name for name in _keyword(schema, "required", list) if isinstance(name, str)}
        return sum(len(name) + size for name in required if (size := self.of(named.get(name, others), depth)))

    def _target(self, reference: str) -> Any:
        """What a JSON pointer into this document leads to, or None."""
        start, *steps = unquote(reference).split("/")
        target: Any = self._root if start == "#" else None
        for step in steps:
            if isinstance(target, dict):
                target = target.get(step.replace("~1", "/").replace("~0", "~"))
            elif isinstance(target, list) and re.fullmatch("[0-9]{1,9}", step) and int(step) < len(target):
                target = target[int(step)]
            else:
                return None
        return target


def _shortest_match(pattern: str) -> int:
    """In characters, counting each group's longest alternative."""
    groups: list[tuple[int, int]] = []  # for each open one, the two lengths below as they were outside it
    longest = length = last = 0  # of the earlier alternatives, of this one, and of its last item
    for part in PATTERN_PART.finditer(pattern):
        if part[1]:
            length, last = length + last * (int(part[1]) - 1), last * int(part[1])
        elif part[0] == "(":
            groups.append((longest, length))
            longest = length = 0
        elif part[0] == ")" and groups:
            last = max(longest, length)
            longest, length = groups.pop()
            length += last
        elif part[0] == "|":
            longest, length = max(longest, length), 0
        elif part[0] not in "^$?*+":
            length, last = length + 1, 1
        if length > MAX_FIXED_BYTES:
            break
    return max(longest, length)
