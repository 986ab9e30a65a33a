"""Translates the fields that Chat Completions and Responses share into native options."""

from typing import Any

from warmchat.api.openai.errors import invalid, renaming_fields, unsupported
from warmchat.api.openai.fields import Fields
from warmchat.protocol.options import Options
from warmchat.serving.model import LoadedModel

# Accepted and ignored: they concern billing, tracing and caching, and never change the result.
IGNORED_FIELDS = frozenset(
    {"model", "user", "metadata", "safety_identifier", "service_tier", "stream_options", "storage_routing"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
)
# Native options that a request may give under the same name. Many are also OpenAI's names.
PASSED_THROUGH = (
    *("temperature", "top_p", "seed", "stop", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("parallel_tool_calls", "top_k", "min_p", "min_tokens", "stop_token_ids", "repetition_penalty", "bad_words"),
    *("word_bias", "soft_prompt", "beams", "length_penalty", "draft_tokens", "template_args"),
)
IGNORED_TOOL_FIELDS = ("cache_control", "output_schema", "defer_loading")


class OptionTranslator:
    """Collects native options, with the request field that each came from, for error messages."""

    def __init__(self, request: Fields, model: LoadedModel) -> None:
        self._request, self._variables = request, model.prompts.template.variables
        self._given: dict[str, Any] = {"overflow": "error"}
        self.names = {"options": ""}
        for name in PASSED_THROUGH:
            self.put(name, request.any(name), name)
        self.put("template_args", request.any("chat_template_kwargs"), "chat_template_kwargs")

    def put(self, option: str, value: Any, field: str) -> None:
        if value is not None:
            self._given[option], self.names[f"options.{option}"] = value, field

    def options(self) -> Options:
        if self._given.get("top_p") == 0:  # which leaves only the likeliest token
            self._given |= {"top_p": 1, "top_k": 1}
        # A forced call has no content for a schema to constrain.
        if self._given.get("tool_choice") not in (None, "auto", "none"):
            self._given.pop("json_schema", None)
        with renaming_fields(
            {native.removeprefix("options").lstrip("."): field for native, field in self.names.items()}
        ):
            return Options.parse(self._given)

    def tools(self, *, nested: bool) -> None:
        """Chat Completions has a function's own fields `nested` under `function`."""
        tools = []
        for index, tool in enumerate(self._request.each("tools")):
            tool.refuse_unless("type", "function")
            body = tool.nested_object("function") if nested else tool
            function = {name: body.any(name) for name in ("name", "description", "parameters", "strict")}
            body.refuse_unless("allowed_callers", ["direct"])
            body.finish(IGNORED_TOOL_FIELDS)
            tools.append({"function": function})
            self.names[f"options.tools.{index}.function"] = body.place
        self.put("tools", tools or None, "tools")
        choice = self._request.any("tool_choice")
        self.put("tool_choice", self._choice(choice, nested) if isinstance(choice, dict) else choice, "tool_choice")

    def _choice(self, given: dict[str, Any], nested: bool) -> Any:
        def name_in(tool: Fields) -> str:
            tool.refuse_unless("type", "function")
            return (tool.nested_object("function") if nested else tool).require("name", str)

        choice = Fields(given, "tool_choice")
        if given.get("type") != "allowed_tools":
            return {"type": "function", "function": {"name": name_in(choice)}}
        allowed = choice.nested_object("allowed_tools") if nested else choice
        self.put("allowed_tools", list(map(name_in, allowed.each("tools"))), "tool_choice")
        return allowed.take("mode", str) or "auto"

    def format(self, given: Fields, *, nested: bool) -> None:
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
            fields.finish({"name", "description", "strict"})

    def effort(self, effort: str | None, field: str) -> None:
        """Map a reasoning effort to the template's `reasoning_effort` or `enable_thinking`.

        If it reads neither, an effort above `low` is refused.
        """
        arguments = self._given.get("template_args", {})
        if effort is None or not isinstance(arguments, dict):
            return
        if "reasoning_effort" in self._variables:
            self._given["template_args"] = {"reasoning_effort": effort} | arguments
        elif "enable_thinking" in self._variables:
            self._given["template_args"] = {"enable_thinking": effort not in ("none", "minimal")} | arguments
        elif effort not in ("none", "minimal", "low"):
            raise unsupported(field, "this model's template has no way to ask for reasoning")

    def logprobs(self, wanted: bool, count: int | None) -> None:
        if count and not wanted:
            raise invalid("top_logprobs", "it needs logprobs: true")
        if wanted:
            self.put("logprobs", count or 0, "top_logprobs")
