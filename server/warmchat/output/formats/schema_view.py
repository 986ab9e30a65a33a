"""What a JSON schema says of a value's type and parts, for formats that are not JSON. The schema may be invalid."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote

TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


@dataclass(frozen=True)
class SchemaView:
    schema: Any
    root: Any  # which references point into

    @cached_property
    def branches(self) -> list[dict[str, Any]]:
        """Its alternatives, with references followed. Each has the keywords that stood beside it too."""
        return list(self._branches(self.schema, set()))

    @cached_property
    def types(self) -> set[str]:
        """Empty if it allows any."""
        each = [types_of(branch) for branch in self.branches]
        return set().union(*each) if all(each) else set()

    def member(self, key: str) -> "SchemaView":
        for branch in self.branches:
            if isinstance(named := branch.get("properties"), dict) and key in named:
                return SchemaView(named[key], self.root)
        return self._first("additionalProperties")

    def item(self) -> "SchemaView":
        return self._first("items")

    def _first(self, keyword: str) -> "SchemaView":
        return SchemaView(next((branch[keyword] for branch in self.branches if keyword in branch), {}), self.root)

    def _branches(self, schema: Any, followed: set[str]) -> Iterator[dict[str, Any]]:
        if not isinstance(schema, dict):
            yield {}
            return
        for keyword in ("$ref", "anyOf", "oneOf", "allOf"):
            inner = schema.get(keyword)
            if keyword == "$ref" and isinstance(inner, str):
                inner = [] if inner in followed else [self._referred(inner)]
                followed.add(schema[keyword])
            if isinstance(inner, list):
                beside = {name: value for name, value in schema.items() if name != keyword}
                yield from (beside | branch for each in inner for branch in self._branches(each, followed))
                return
        yield schema

    def _referred(self, reference: str) -> Any:
        schema = self.root
        for step in unquote(reference).split("/")[1:]:
            schema = schema.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(schema, dict) else None
        return schema


def constants_of(branch: dict[str, Any]) -> list[Any] | None:
    if "const" in branch:
        return [branch["const"]]
    return branch["enum"] if isinstance(branch.get("enum"), list) else None


def types_of(branch: dict[str, Any]) -> set[str]:
    named = branch.get("type")
    if names := {name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)}:
        return names
    if constants := constants_of(branch):
        return {TYPE_NAMES[type(each)] for each in constants}
    return {"object"} if "properties" in branch else set()
