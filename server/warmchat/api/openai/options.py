"""Translates the fields that OpenAI's routes share into native options."""

from typing import Any

from warmchat.api.common.errors import invalid, unsupported
from warmchat.api.common.fields import RequestFields
from warmchat.api.common.options import OptionTranslator
from warmchat.api.openai.tools import ToolCatalog, chat_function, flat_name


class OpenAiOptions(OptionTranslator):
    """Chat Completions has the fields of a function or a schema `nested` under a key of that name."""

    def chat_tools(self) -> None:
        self._put_tools([chat_function(tool) for tool in self._request.each("tools")], nested=True)

    def response_tools(self) -> ToolCatalog:
        catalog = ToolCatalog(self._request.each("tools"))
        self._put_tools(catalog.functions, nested=False)
        return catalog

    def format(self, given: RequestFields, *, nested: bool) -> None:
        kind = given.take("type", str) or "text"
        if kind not in ("text", "json_object", "json_schema"):
            raise unsupported(given.name("type"), "expected text, json_object or json_schema")
        body = given.nested_object("json_schema") if nested else given
        schema, outer_schema = body.take("schema", dict), given.take("schema", dict)
        if schema is None:
            schema = outer_schema
        if kind != "text":
            self.put("json_schema", {"type": "object"} if schema is None else schema, given.place)
        for fields in (body, given):
            if fields.take("strict", bool):
                self.loose.discard("json_schema")
            fields.finish({"name", "description"})

    def logprobs(self, wanted: bool, count: int | None) -> None:
        if count and not wanted:
            raise invalid("top_logprobs", "it needs logprobs: true")
        if wanted:
            self.put("logprobs", count or 0, "top_logprobs")

    def _put_tools(self, functions: list[tuple[dict[str, Any], str]], *, nested: bool) -> None:
        self.put("tools", [{"function": function} for function, _ in functions] or None, "tools")
        self.names |= {f"options.tools.{index}.function": place for index, (_, place) in enumerate(functions)}
        choice = self._request.any("tool_choice")
        self.put("tool_choice", self._choice(choice, nested) if isinstance(choice, dict) else choice, "tool_choice")

    def _choice(self, given: dict[str, Any], nested: bool) -> Any:
        def name_in(tool: RequestFields) -> str:
            tool.refuse_unless("type", "function", *(() if nested else ("custom",)))
            return tool.nested_object("function").require("name", str) if nested else flat_name(tool)

        choice = RequestFields(given, "tool_choice")
        if given.get("type") != "allowed_tools":
            return {"type": "function", "function": {"name": name_in(choice)}}
        allowed = choice.nested_object("allowed_tools") if nested else choice
        self.put("allowed_tools", list(map(name_in, allowed.each("tools"))), "tool_choice")
        return allowed.take("mode", str) or "auto"
