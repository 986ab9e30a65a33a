"""Translates the fields that OpenAI's routes share into native options."""

from typing import Any

from warmchat.api.common.errors import unsupported
from warmchat.api.common.fields import RequestFields
from warmchat.api.common.options import OptionTranslator
from warmchat.api.openai.tools import ToolCatalog, flat_name


class OpenAiOptions(OptionTranslator):
    """Chat Completions has the fields of a function or a schema `nested` under a key of that name."""

    def chat_tools(self) -> ToolCatalog:
        catalog = ToolCatalog()
        for tool in self._request.each("tools"):
            catalog.add_chat(tool)
        self._put_tools(catalog, nested=True)
        return catalog

    def response_tools(self, added: ToolCatalog) -> ToolCatalog:
        """`added` are those that the conversation's items have brought."""
        catalog = ToolCatalog()
        for tool in self._request.each("tools"):
            catalog.add_response(tool)
        catalog.update(added)
        self._put_tools(catalog, nested=False)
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

    def _put_tools(self, catalog: ToolCatalog, *, nested: bool) -> None:
        self.put_tools(catalog.functions)
        choice = self._request.any("tool_choice")
        self.put("tool_choice", self._choice(choice, nested) if isinstance(choice, dict) else choice, "tool_choice")

    def _choice(self, given: dict[str, Any], nested: bool) -> Any:
        def name_in(tool: RequestFields) -> str:
            tool.refuse_unless("type", "function", "custom")
            return flat_name(tool.nested_object(tool.given.get("type") or "function") if nested else tool)

        choice = RequestFields(given, "tool_choice")
        if given.get("type") != "allowed_tools":
            return {"type": "function", "function": {"name": name_in(choice)}}
        allowed = choice.nested_object("allowed_tools") if nested else choice
        self.put("allowed_tools", list(map(name_in, allowed.each("tools"))), "tool_choice")
        return allowed.take("mode", str) or "auto"
