"""Parses a request to create a response."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from warmchat.api.backend import Backend
from warmchat.api.common.errors import invalid
from warmchat.api.common.fields import RequestFields
from warmchat.api.openai.messages import verbosity_hint
from warmchat.api.openai.options import OpenAiOptions
from warmchat.api.openai.tools import ToolCatalog, added_tools
from warmchat.protocol.messages import Message
from warmchat.protocol.options import Options
from warmchat.serving.model import LoadedModel

# They concern hosted tools, responses in the background, and how OpenAI compresses old images.
IGNORED = ("max_tool_calls", "background_options", "image")
ADDED_TOOLS = "additional_tools"  # a stored response's field, from which the next response inherits them


@dataclass(frozen=True, slots=True)
class ResponseRequest:
    items: list[Any]
    instructions: str | None
    hint: str | None
    store: bool
    generate: bool
    options: Options
    catalog: ToolCatalog
    loose: set[str]  # see `with_loose_schemas`
    names: dict[str, str]  # see `renaming_fields`
    drops_old_reasoning: bool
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


def _added_tools(items: list[Any], earlier: Sequence[Message]) -> ToolCatalog:
    """Those that the items bring, and those that items have brought to the responses that this one follows."""
    inherited = earlier[-1].get("response", {}).get(ADDED_TOOLS, ()) if earlier else ()
    catalog, brought = ToolCatalog.from_definitions(inherited, "previous_response_id"), ToolCatalog()
    for tool in added_tools(items):
        brought.add_response(tool)
    catalog.update(brought)
    return catalog


def parse_request(
    request: RequestFields, backend: Backend, model: LoadedModel, earlier: Sequence[Message]
) -> ResponseRequest:
    """`earlier` is the history of its `previous_response_id`."""
    items = request.any("input")
    if not isinstance(items, str | list | None):
        raise invalid("input", "expected a string or an array of items")
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items or []
    instructions, previous = request.take("instructions", str), request.given.get("previous_response_id")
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
    added = _added_tools(items, earlier)
    catalog, text = translator.response_tools(added), request.nested_object("text")
    text_format = text.take("format", dict) or {}
    translator.format(RequestFields(text_format, "text.format"), nested=False)
    hint = verbosity_hint(text)
    text.finish()
    count, included = request.take("top_logprobs", int), request.take("include", list) or []
    translator.logprobs(bool(count) or "message.output_text.logprobs" in included, count)
    request.refuse_unless("background", False)
    request.refuse_unless("context_management", [])
    echo = _metadata_fields(request)
    options = translator.finish(IGNORED, refused=("conversation", "prompt"))
    echo |= {"instructions": instructions, "previous_response_id": previous, "store": store, "truncation": truncation}
    echo |= _tools_and_format(options, text_format) | ({ADDED_TOOLS: added.definitions()} if added.functions else {})
    names, loose, drops = translator.names, translator.loose, translator.drops_old_reasoning
    return ResponseRequest(items, instructions, hint, store, generate, options, catalog, loose, names, drops, echo)
