"""Parses a request to create a message, or to count its tokens."""

import json
from typing import Any, NamedTuple

from warmchat.api.anthropic.messages import MessageConverter
from warmchat.api.common.endpoint import ApiCall
from warmchat.api.common.errors import invalid
from warmchat.api.common.fields import RequestFields
from warmchat.api.common.messages import history_rule
from warmchat.api.common.options import OptionTranslator
from warmchat.prompt.template.messages import joined_text
from warmchat.serving.model import LoadedModel
from warmchat.sessions.completions import CompletionRequest

# `context_management` only permits a server to drop old content, and `fallbacks` apply only after a refusal.
IGNORED = (
    *("context_management", "inference_geo", "speed", "container", "diagnostics", "billing_policy", "resumption"),
    *("fallbacks", "fallback_credit_token", "server_timeout_minutes", "user_profile_id", "workspace_id"),
)
REFUSED = ("mcp_servers", "thread", "compaction")
TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class MessageRequest(NamedTuple):
    completion: CompletionRequest
    names: dict[str, str]  # see `renaming_fields`
    shows_thinking: bool


def _function(tool: RequestFields) -> tuple[dict[str, Any], str]:
    function = {name: tool.any(name) for name in ("name", "strict")}
    description, examples = tool.take("description", str), tool.take("input_examples", list)
    if examples:
        description = joined_text(description or "", f"Example inputs: {json.dumps(examples, ensure_ascii=False)}")
    return function | {"description": description, "parameters": tool.take("input_schema", dict)}, tool.place


def _read_tools(request: RequestFields, translator: OptionTranslator) -> None:
    """Tools whose schema only Anthropic has, such as its web search, are left out."""
    translator.put_tools(
        [_function(tool) for tool in request.each("tools") if tool.take("type", str) in (None, "custom")]
    )
    choice = request.nested_object("tool_choice")
    kind = choice.take("type", str) or "auto"
    if kind == "tool":
        translator.put("tool_choice", {"function": {"name": choice.require("name", str)}}, "tool_choice")
    elif kind in TOOL_CHOICES:
        translator.put("tool_choice", TOOL_CHOICES[kind], "tool_choice")
    else:
        raise invalid("tool_choice.type", "expected auto, any, tool or none")
    if choice.take("disable_parallel_tool_use", bool):
        translator.put("parallel_tool_calls", False, "tool_choice")


def _read_output(request: RequestFields, translator: OptionTranslator) -> bool:
    """Returns whether thinking is on. As at Anthropic, it is off unless it is asked for."""
    config = request.nested_object("output_config")
    config.refuse_unless("task_budget")
    is_thinking, effort = bool(translator.is_thinking), config.take("effort", str)
    translator.think(is_thinking)
    if is_thinking:
        translator.effort(effort)
    for output_format in (request.nested_object("output_format"), config.nested_object("format")):
        translator.put("json_schema", output_format.take("schema", dict), output_format.place)
    return is_thinking


async def parse_request(api_call: ApiCall, request: RequestFields, model: LoadedModel) -> MessageRequest:
    converter = MessageConverter(system_is_fixed=api_call.system_is_fixed)
    parsed = await api_call.parsed(lambda: _parse(api_call, request, model, converter))
    await converter.read_files(api_call.backend.services, api_call.owner)
    return parsed


def _parse(
    api_call: ApiCall, request: RequestFields, model: LoadedModel, converter: MessageConverter
) -> MessageRequest:
    converter.add_system(request, "system")
    messages = list(request.each("messages"))
    if not messages:
        raise invalid("messages", "expected at least one message")
    for message in messages:
        converter.add(message)
    if not converter.messages:
        raise invalid("messages", "expected a message with some content")
    is_prompt_only = api_call.body.get("max_tokens") == 0 and request.any("max_tokens") == 0
    translator = OptionTranslator(request, api_call.backend, model)
    _read_tools(request, translator)
    shows_thinking = _read_output(request, translator)
    rule = history_rule(request, converter.messages, continues=True)
    completion = CompletionRequest(
        api_call.owner,
        api_call.route,
        converter.messages,
        translator.finish(IGNORED, REFUSED),
        converter.images,
        n=0 if is_prompt_only else 1,
        rule=rule,
        loose=translator.loose,
    )
    return MessageRequest(completion, translator.names | {"content": "messages"}, shows_thinking)
