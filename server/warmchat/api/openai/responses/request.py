"""Parses a request to create a response."""

import json
from dataclasses import dataclass
from typing import Any

from warmchat.api.backend import Backend
from warmchat.api.common.errors import invalid
from warmchat.api.common.fields import RequestFields
from warmchat.api.openai.messages import verbosity_hint
from warmchat.api.openai.options import OpenAiOptions
from warmchat.api.openai.tools import ToolCatalog
from warmchat.protocol.options import Options
from warmchat.serving.model import LoadedModel


@dataclass(frozen=True, slots=True)
class ResponseRequest:
    items: list[Any]
    instructions: str | None
    hint: str | None
    previous: str | None
    store: bool
    generate: bool
    options: Options
    catalog: ToolCatalog
    loose: set[str]  # see `with_loose_schemas`
    names: dict[str, str]  # see `renaming_fields`
    echo: dict[str, Any]  # the request's fields that the response echoes


def _metadata_fields(request: RequestFields) -> dict[str, Any]:
    given = request.take("metadata", dict) or {}
    metadata = {name: value if isinstance(value, str) else json.dumps(value) for name, value in given.items()}
    return {"metadata": metadata} | {
        name: request.take(name, str) for name in ("user", "safety_identifier", "prompt_cache_key")
    }


def _tools_and_format(options: Options, given: dict[str, Any]) -> dict[str, Any]:
    """Echo these fields from the parsed options, so that nothing unvalidated is stored or sent back."""
    choice: Any = options.tool_choice or "auto"
    if options.allowed_tools and choice != "none":
        allowed = [{"type": "function", "name": name} for name in options.allowed_tools]
        choice = {"type": "allowed_tools", "mode": choice, "tools": allowed}
    elif isinstance(choice, dict):
        choice = {"type": "function", **choice["function"]}
    text_format: dict[str, Any] = {"type": given.get("type") or "text"}
    if text_format["type"] == "json_schema":
        text_format |= {
            "name": str(given.get("name", "")),
            "description": None,
            "schema": options.json_schema,
            "strict": True,
        }
    tools = [{"type": "function", **tool.function.model_dump()} for tool in options.tools or ()]
    return {"tools": tools, "tool_choice": choice, "text": {"format": text_format}}


def parse_request(request: RequestFields, backend: Backend, model: LoadedModel) -> ResponseRequest:
    items = request.any("input")
    if not isinstance(items, str | list | None):
        raise invalid("input", "expected a string or an array of items")
    instructions, previous = request.take("instructions", str), request.take("previous_response_id", str)
    if instructions and backend.settings.has_system_prompt(request.any("model")):
        raise invalid("instructions", "this server sets the system prompt itself")
    store = request.take("store", bool) is not False
    generate = request.take("generate", bool) is not False
    if request.nested_object("prompt_cache_options").take("prewarm", bool):
        generate = False
    translator = OpenAiOptions(request, backend, model)
    translator.put("max_tokens", request.any("max_output_tokens"), "max_output_tokens")
    truncation = request.take("truncation", str) or "disabled"
    if truncation not in ("auto", "disabled"):
        raise invalid("truncation", "expected auto or disabled")
    translator.put("overflow", "trim" if truncation == "auto" else None, "truncation")
    catalog = translator.response_tools()
    text, reasoning = request.nested_object("text"), request.nested_object("reasoning")
    text_format = text.take("format", dict) or {}
    translator.format(RequestFields(text_format, "text.format"), nested=False)
    hint = verbosity_hint(text)
    text.finish()
    translator.effort(reasoning.take("effort", str))
    reasoning.refuse_unless("context", "auto")
    reasoning.refuse_unless("mode", "standard")
    reasoning.finish({"summary", "generate_summary"})  # no summary is made, since the full reasoning is returned
    count, included = request.take("top_logprobs", int), request.take("include", list) or []
    translator.logprobs(bool(count) or "message.output_text.logprobs" in included, count)
    request.refuse_unless("background", False)
    request.refuse_unless("context_management", [])
    echo = _metadata_fields(request)
    # `max_tool_calls` limits hosted tools, of which there are none.
    options = translator.finish(("max_tool_calls",), refused=("conversation", "prompt"))
    echo |= {"instructions": instructions, "previous_response_id": previous, "store": store, "truncation": truncation}
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items or []
    echo |= _tools_and_format(options, text_format)
    names, loose = translator.names, translator.loose
    return ResponseRequest(items, instructions, hint, previous, store, generate, options, catalog, loose, names, echo)
