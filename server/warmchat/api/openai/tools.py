"""Reads a request's tools as functions, which are the only kind that chat templates know."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

from warmchat.api.common.fields import RequestFields
from warmchat.prompt.template.messages import joined_text

FUNCTION_FIELDS = ("name", "description", "parameters", "strict")
TOOL_ITEMS = ("additional_tools", "tool_search_output")  # input items that bring tools
IGNORED_FIELDS = ("cache_control", "output_schema", "defer_loading", "async")
CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
FIRST_STRING = re.compile(r'\{"(?:[^"\\]|\\.)*+": "((?:[^"\\]|\\.)*+)')

Function = tuple[dict[str, Any], str]  # with the name of the request's field that it came from


class ToolName(NamedTuple):
    name: str
    namespace: str | None = None
    is_custom: bool = False  # it takes free text, which the model gives as its one argument

    @property
    def flat(self) -> str:
        return f"{self.namespace}.{self.name}" if self.namespace else self.name


def flat_name(item: RequestFields) -> str:
    return ToolName(item.require("name", str), item.take("namespace", str)).flat


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


class CustomInput:
    """Reads the free text from a custom call's arguments, whose pieces never end inside an escape."""

    def __init__(self) -> None:
        self._arguments = ""  # less the free text that has been read, or each piece would cost as much as all

    def push(self, piece: str) -> str:
        """The free text that this piece adds."""
        self._arguments += piece
        if not (found := FIRST_STRING.match(self._arguments)):
            return ""
        self._arguments = self._arguments[: found.start(1)] + self._arguments[found.end(1) :]
        return str(json.loads(f'"{found[1]}"'))


def _function(body: RequestFields) -> Function:
    function = {name: body.any(name) for name in FUNCTION_FIELDS}
    body.refuse_unless("allowed_callers", ["direct"])
    body.finish(IGNORED_FIELDS)
    return function, body.place


def _custom_function(tool: RequestFields) -> Function:
    """Its grammar is shown to the model, but not enforced."""
    given = tool.nested_object("format")
    grammar = given.take("definition", str) or given.nested_object("grammar").take("definition", str)
    description = joined_text(
        tool.take("description", str) or "", (grammar and f"The input's grammar:\n{grammar}") or ""
    )
    function, place = _function(tool)
    return function | {"description": description, "parameters": CUSTOM_PARAMETERS}, place


def added_tools(items: list[Any]) -> Iterator[RequestFields]:
    """The tools that a request's input items bring."""
    for index, item in enumerate(items):
        if isinstance(item, dict) and item.get("type") in TOOL_ITEMS:
            yield from RequestFields(item, f"input.{index}").each("tools")


class ToolCatalog:
    """A request's tools, as functions."""

    def __init__(self) -> None:
        self.functions: list[Function] = []
        self._names: dict[str, ToolName] = {}

    def __getitem__(self, flat: str) -> ToolName:
        return self._names.get(flat, ToolName(flat))

    def add_chat(self, tool: RequestFields) -> None:
        kind = "custom" if tool.given.get("type") == "custom" else "function"
        tool.refuse_unless("type", kind)
        self._add(tool.nested_object(kind), kind, None, "")

    def add_response(self, tool: RequestFields) -> None:
        """A hosted one, such as `web_search`, is left out."""
        if (kind := tool.take("type", str) or "function") != "namespace":
            self._add(tool, kind, None, "")
            return
        namespace, introduction = tool.require("name", str), tool.take("description", str) or ""
        for index, inner in enumerate(tool.each("tools")):
            self._add(inner, inner.take("type", str) or "function", namespace, "" if index else introduction)

    def update(self, later: "ToolCatalog") -> None:
        """Add its tools. Each replaces any that has its name."""
        latest = {str(each[0]["name"]): each for each in later.functions}
        self.functions = [*(each for each in self.functions if str(each[0]["name"]) not in latest), *latest.values()]
        self._names |= later._names

    def definitions(self) -> list[dict[str, Any]]:
        """For `from_definitions`. Call it only once the functions have been validated."""
        return [function | {"called": self[function["name"]]._asdict()} for function, _ in self.functions]

    @classmethod
    def from_definitions(cls, definitions: Iterable[dict[str, Any]], place: str) -> Self:
        catalog = cls()
        for definition in definitions:
            catalog._names[definition["name"]] = ToolName(**definition["called"])
            catalog.functions.append(({name: definition[name] for name in FUNCTION_FIELDS}, place))
        return catalog

    def _add(self, tool: RequestFields, kind: str, namespace: str | None, introduction: str) -> None:
        if kind not in ("function", "custom"):
            return
        function, place = _custom_function(tool) if kind == "custom" else _function(tool)
        if isinstance(function["name"], str):
            name = ToolName(function["name"], namespace, kind == "custom")
            function["name"], self._names[name.flat] = name.flat, name
        if introduction and isinstance(function["description"], str | None):
            function["description"] = joined_text(introduction, function["description"] or "")
        self.functions.append((function, place))
