"""Reads a request's tools as functions, which are the only kind that chat templates know."""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from warmchat.api.common.fields import RequestFields
from warmchat.prompt.template.messages import joined_text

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


def custom_input(arguments: str) -> str:
    """The free text so far. The arguments may be unfinished, but never end inside an escape."""
    found = FIRST_STRING.match(arguments)
    return str(json.loads(f'"{found[1]}"')) if found else ""


def chat_function(tool: RequestFields) -> Function:
    tool.refuse_unless("type", "function")
    return _function(tool.nested_object("function"))


def _function(body: RequestFields) -> Function:
    function = {name: body.any(name) for name in ("name", "description", "parameters", "strict")}
    body.refuse_unless("allowed_callers", ["direct"])
    body.finish(IGNORED_FIELDS)
    return function, body.place


def _custom_function(tool: RequestFields) -> Function:
    """Its grammar is shown to the model, but not enforced."""
    grammar = tool.nested_object("format").take("definition", str)
    description = joined_text(
        tool.take("description", str) or "", (grammar and f"The input's grammar:\n{grammar}") or ""
    )
    function, place = _function(tool)
    return function | {"description": description, "parameters": CUSTOM_PARAMETERS}, place


class ToolCatalog:
    """The tools of a request to Responses. Hosted ones, such as `web_search`, are left out."""

    def __init__(self, tools: Iterable[RequestFields]) -> None:
        self.functions: list[Function] = []
        self._names: dict[str, ToolName] = {}
        for tool in tools:
            if (kind := tool.take("type", str) or "function") != "namespace":
                self._add(tool, kind, None, "")
                continue
            namespace, introduction = tool.require("name", str), tool.take("description", str) or ""
            for index, inner in enumerate(tool.each("tools")):
                self._add(inner, inner.take("type", str) or "function", namespace, "" if index else introduction)

    def __getitem__(self, flat: str) -> ToolName:
        return self._names.get(flat, ToolName(flat))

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
