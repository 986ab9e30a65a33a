"""Parses a request to create a message, or to count its tokens."""

from typing import NamedTuple

from warmchat.api.anthropic.messages import MessageConverter
from warmchat.api.common.endpoint import ApiCall
from warmchat.api.common.errors import invalid
from warmchat.api.common.fields import RequestFields
from warmchat.api.common.options import OptionTranslator
from warmchat.prompt.history import continuing_history
from warmchat.serving.model import LoadedModel
from warmchat.sessions.completions import CompletionRequest

# `context_management` only permits a server to drop old content.
IGNORED = ("context_management", "inference_geo", "speed", "container")
TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class MessageRequest(NamedTuple):
    completion: CompletionRequest
    names: dict[str, str]  # see `renaming_fields`
    shows_thinking: bool


def _read_tools(request: RequestFields, translator: OptionTranslator) -> None:
    """Tools whose schema only Anthropic has, such as its web search, are left out."""
    tools = [tool for tool in request.each("tools") if tool.take("type", str) in (None, "custom")]
    functions = []
    for index, tool in enumerate(tools):
        function = {name: tool.any(name) for name in ("name", "description", "strict")}
        functions.append({"function": function | {"parameters": tool.take("input_schema", dict)}})
        translator.names[f"options.tools.{index}.function"] = tool.place
    translator.put("tools", functions or None, "tools")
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
    config, thinking = request.nested_object("output_config"), request.nested_object("thinking")
    is_thinking, effort = thinking.take("type", str) not in (None, "disabled"), config.take("effort", str)
    translator.think(is_thinking)
    if is_thinking:
        translator.effort(effort)
    for output_format in (request.nested_object("output_format"), config.nested_object("format")):
        translator.put("json_schema", output_format.take("schema", dict), output_format.place)
    return is_thinking


def parse_request(api_call: ApiCall, request: RequestFields, model: LoadedModel) -> MessageRequest:
    converter = MessageConverter(
        system_is_fixed=api_call.backend.settings.has_system_prompt(api_call.body.get("model"))
    )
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
    completion = CompletionRequest(
        api_call.owner,
        api_call.route,
        converter.messages,
        translator.finish(IGNORED, refused=("mcp_servers",)),
        converter.images,
        n=0 if is_prompt_only else 1,
        rule=continuing_history,
        loose=translator.loose,
    )
    return MessageRequest(completion, translator.names | {"content": "messages"}, shows_thinking)
