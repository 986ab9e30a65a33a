"""Writes the grammar of a call's arguments, in each syntax that models have for them."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from warmchat.constraints.lark import ANYTHING, Rules, json_expression, literal, markup_expression, without
from warmchat.output.formats.markup import GEMMA_QUOTE, Arguments, Tags
from warmchat.output.formats.schema_view import TYPE_NAMES, SchemaView, constants_of, types_of

ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"
ALL_TYPES = frozenset(TYPE_NAMES.values())
PYTHON_CONSTANTS = {"boolean": ('"True"', '"False"'), "null": ('"None"',)}

Member = Callable[[str | None, SchemaView], str]  # the expression for a key and its value. None is any key.


def arguments_expression(rules: Rules, syntax: Arguments, schema: dict[str, Any]) -> str:
    """What the grammar cannot express, such as a string's `format` outside JSON, is left to the final validation."""
    if syntax in ("json", "object"):
        return json_expression(schema)
    view = SchemaView(schema, schema)
    if isinstance(syntax, Tags):
        return _members(rules, view, lambda key, value: _element(rules, syntax, key, value), "")
    if syntax == "python":
        return _members(rules, view, lambda key, value: _keyword_argument(rules, key, value), ", ")
    return _GemmaValues(rules).members(view)


def _members(rules: Rules, view: SchemaView, member: Member, separator: str, *, is_sorted: bool = False) -> str:
    choices = []
    for branch in view.branches:
        named, required = branch.get("properties") or {}, branch.get("required") or []
        keys = list(dict.fromkeys([*named, *required]))
        if keys or branch.get("additionalProperties") is False:
            keys = sorted(keys, key=str.lower) if is_sorted else keys
            own = SchemaView(branch, view.root)
            members = [(rules.add(member(key, own.member(key))), key in required) for key in keys]
            choices.append(_in_order(rules, members, literal(separator)))
        else:
            any_member = rules.add(member(None, SchemaView(branch.get("additionalProperties"), view.root)))
            choices.append(f"({any_member} ({literal(separator)} {any_member})*)?")
    return " | ".join(choices)


def _in_order(rules: Rules, members: Sequence[tuple[str, bool]], separator: str) -> str:
    """Each member is a rule's name, and whether it is required."""
    from_first = from_later = '""'  # the rest of the members, when none or some have been written
    for name, is_required in reversed(members):
        from_first = rules.add(f"{name} {from_later}" + ("" if is_required else f" | {from_first}"))
        from_later = rules.add(f"({separator} {name}){'' if is_required else '?'} {from_later}")
    return from_first


def _json(rules: Rules, schema: Any, root: Any) -> str:
    """A part of the schema `root`, whose references must still lead there."""
    schema = schema if isinstance(schema, dict) else {}
    if '"$ref"' in json.dumps(schema):
        moved = json.dumps([schema, root]).replace('"$ref": "#', '"$ref": "#/$defs/root')
        schema, root = json.loads(moved)
        schema |= {"$defs": {"root": {name: value for name, value in root.items() if name != "$id"}}}
    return rules.add(json_expression(schema))


def _raw_string(rules: Rules, branch: dict[str, Any], close: str, padding: str = "") -> str:
    """A string with no escapes, and what closes it. They are one token of the grammar, as its lexer cannot go back."""
    if (constants := constants_of(branch)) is not None:
        return " | ".join(literal(f"{each}{padding}{close}") for each in constants if isinstance(each, str))
    conditions = [without(close)]
    if "minLength" in branch or "maxLength" in branch:
        longest = int(branch["maxLength"]) if "maxLength" in branch else ""
        conditions.append(f"/(?s:.{{{int(branch.get('minLength', 0))},{longest}}})/")
    if pattern := branch.get("pattern"):
        escaped = re.sub(r"\\.|/|\n", lambda found: {"/": r"\/", "\n": r"\n"}.get(found[0], found[0]), pattern)
        is_start, is_end = escaped.startswith("^"), escaped.endswith("$") and not escaped.endswith(r"\$")
        body = escaped[int(is_start) : len(escaped) - int(is_end)]
        if not re.search(r"(?<![\[\\])\^|(?<!\\)\$", body):  # the lexer takes no anchors
            conditions.append(f"({'' if is_start else ANYTHING} /{body or '()'}/ {'' if is_end else ANYTHING})")
    return rules.add(f"{rules.add_terminal(' & '.join(conditions))} {literal(padding + close)}", is_lazy=True)


def _as_type(branch: dict[str, Any], kind: str) -> dict[str, Any]:
    return branch if constants_of(branch) is not None else branch | {"type": kind}


def _element(rules: Rules, tags: Tags, key: str | None, view: SchemaView) -> str:
    before_key, after_key = (markup_expression(each, has_loose_newlines=True) for each in tags.open.split("$key"))
    opening = f"{before_key} {ANY_KEY if key is None else literal(key)} {after_key}"
    close, ending = tags.close.strip().replace("$key", key or "$key"), ""
    if key is None and "$key" in close:  # no grammar can repeat a key that it does not know
        close, _, after_key = close.partition("$key")
        ending = f"{ANY_KEY} {literal(after_key)}"
    choices = []
    for branch in view.branches:
        types = types_of(branch) or {"string"}  # any value can be written as text
        if "string" in types:
            choices.append(_raw_string(rules, branch, close, tags.padding))
        for kind in sorted(types - {"string"}):
            choices.append(f"{_json(rules, _as_type(branch, kind), view.root)} {literal(tags.padding + close)}")
    newline = '"\\n"?' if tags.close.endswith("\n") else ""
    return f"{opening} {literal(tags.padding)} ({' | '.join(filter(None, choices))}) {ending} {newline}"


def _keyword_argument(rules: Rules, key: str | None, view: SchemaView) -> str:
    """JSON is Python too, but for three words."""
    choices = [_json(rules, view.schema, view.root)]
    if all(constants_of(branch) is None for branch in view.branches):
        choices += [word for kind, words in PYTHON_CONSTANTS.items() if kind in view.types for word in words]
    return f'{ANY_KEY if key is None else literal(key)} "=" ({" | ".join(choices)})'


class _GemmaValues:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._names: dict[str, str] = {}  # by schema, which may contain itself

    def members(self, view: SchemaView) -> str:
        def member(key: str | None, value: SchemaView) -> str:
            return f'{ANY_KEY if key is None else literal(key)} ":" {self._value(value)}'

        return _members(self._rules, view, member, ",", is_sorted=True)

    def _value(self, view: SchemaView) -> str:
        if (key := json.dumps(view.schema)) not in self._names:
            name = self._names[key] = self._rules.reserve()
            kinds = [(branch, kind) for branch in view.branches for kind in sorted(types_of(branch) or ALL_TYPES)]
            self._rules.define(name, " | ".join(self._typed(branch, kind, view.root) for branch, kind in kinds))
        return self._names[key]

    def _typed(self, branch: dict[str, Any], kind: str, root: Any) -> str:
        view = SchemaView(branch, root)
        if kind == "string":
            return f"{literal(GEMMA_QUOTE)} ({_raw_string(self._rules, branch, GEMMA_QUOTE)})"
        if kind == "object" and constants_of(branch) is None:
            return f'"{{" ({self.members(view)}) "}}"'
        if kind != "array" or constants_of(branch) is not None or "prefixItems" in branch:
            return _json(self._rules, _as_type(branch, kind), root)
        item, least, most = self._value(view.item()), int(branch.get("minItems", 0)), branch.get("maxItems")
        if most == 0:
            return '"[]"'
        later = "" if most == 1 else f'("," {item}){{{max(0, least - 1)},{"" if most is None else int(most) - 1}}}'
        return f'"[" ({item} {later}){"" if least else "?"} "]"'
