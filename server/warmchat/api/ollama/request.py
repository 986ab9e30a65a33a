"""Parses a request to `/api/chat` or `/api/generate`."""

from dataclasses import replace
from typing import Any, NamedTuple

from warmchat.api.common.endpoint import ApiCall
from warmchat.api.common.errors import invalid
from warmchat.api.common.fields import RequestFields
from warmchat.api.common.messages import history_rule
from warmchat.api.common.options import OptionTranslator
from warmchat.api.ollama.context import messages_in
from warmchat.api.ollama.messages import MessageConverter
from warmchat.serving.model import LoadedModel
from warmchat.sessions.completions import CompletionRequest

IGNORED = ("stream", "shift")  # a reply that fills the context ends with `length` either way
REFUSED = ("width", "height", "steps")  # they ask for an image


class OllamaRequest(NamedTuple):
    completion: CompletionRequest
    names: dict[str, str]  # see `renaming_fields`


def _function(tool: RequestFields) -> tuple[dict[str, Any], str]:
    tool.refuse_unless("type", "function", "")
    body = tool.nested_object("function")
    return {name: body.any(name) for name in ("name", "description", "parameters")}, body.place


def _with_options(
    api_call: ApiCall, request: RequestFields, translator: OptionTranslator, converter: MessageConverter, input: str
) -> OllamaRequest:
    """`input` names the field that has the prompt."""
    match request.any("format"):
        case "json":
            translator.put("json_schema", {"type": "object"}, "format")
        case dict(schema):
            translator.put("json_schema", schema, "format")
        case None | "":
            pass
        case _:
            raise invalid("format", 'expected "json" or a JSON schema')
    translator.logprobs(bool(request.take("logprobs", bool)), request.take("top_logprobs", int))
    translator.put("overflow", None if request.take("truncate", bool) is False else "trim", "truncate")
    request.refuse_unless("_debug_render_only", False)
    options = translator.finish(IGNORED, REFUSED)
    completion = CompletionRequest(
        api_call.owner, api_call.route, converter.messages, options, converter.images, loose=translator.loose
    )
    return OllamaRequest(completion, translator.names | {"content": input, "messages": input})


def parse_chat(api_call: ApiCall, model: LoadedModel) -> OllamaRequest:
    request, converter = RequestFields(api_call.body), MessageConverter(system_is_fixed=api_call.system_is_fixed)
    for message in request.each("messages"):
        converter.add(message)
    translator = OptionTranslator(request, api_call.backend, model)
    translator.put_tools(list(map(_function, request.each("tools"))))
    rule = history_rule(request, converter.messages, continues=True)
    completion, names = _with_options(api_call, request, translator, converter, "messages")
    return OllamaRequest(replace(completion, rule=rule), names)


def parse_generate(api_call: ApiCall, model: LoadedModel) -> OllamaRequest:
    request, converter = RequestFields(api_call.body), MessageConverter(system_is_fixed=api_call.system_is_fixed)
    prompt, system, is_raw = request.require("prompt", str), request.take("system", str), request.take("raw", bool)
    earlier = messages_in(request.take("context", list) or [])
    request.refuse_unless("suffix", "")
    request.refuse_unless("template", "")
    if is_raw and (system or earlier or api_call.body.get("images")):
        raise invalid("raw", "it cannot be combined with system, context or images")
    if system and api_call.system_is_fixed:
        raise invalid("system", "this server sets the system prompt itself")
    if system:  # it replaces the one that the conversation began with
        earlier = [("system", system), *(each for each in earlier if each[0] != "system")]
    for role, text in earlier:
        converter.add_text(role, text, RequestFields({}, "context"))
    converter.add_text("user", prompt, request)
    translator = OptionTranslator(request, api_call.backend, model)
    completion, names = _with_options(api_call, request, translator, converter, "prompt")
    return OllamaRequest(replace(completion, raw_prompt=prompt) if is_raw else completion, names)
