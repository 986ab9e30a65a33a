"""`POST /v1/chat/completions`."""

import secrets
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from warmchat.api.backend import Backend
from warmchat.api.common.endpoint import ApiCall
from warmchat.api.common.errors import invalid, renaming_fields
from warmchat.api.common.fields import RequestFields
from warmchat.api.common.messages import history_rule
from warmchat.api.common.scores import logprobs_of
from warmchat.api.openai.messages import MessageConverter, verbosity_hint, with_hint
from warmchat.api.openai.options import OpenAiOptions
from warmchat.api.openai.tools import CustomInput, ToolCatalog
from warmchat.prompt.history import without_old_reasoning
from warmchat.protocol.messages import Call, CallPiece, TokenScore, joined_pieces
from warmchat.serving.generator import Generator
from warmchat.serving.model import LoadedModel
from warmchat.serving.updates import ReplyUpdate
from warmchat.serving.usage import TokenUsage
from warmchat.sessions.completion_output import CompletionOutput
from warmchat.sessions.completions import Completion, CompletionRequest, run_completion

IGNORED = ("store", "prediction")  # a prediction is only a hint for speed
REFUSED = ("audio", "functions", "function_call", "web_search_options")


def choice_count(request: RequestFields, backend: Backend) -> int:
    count = request.take("n", int)
    if count is not None and not 1 <= count <= backend.settings.max_turns:
        raise invalid("n", f"expected 1 to {backend.settings.max_turns} (--max-turns)")
    return count or 1


def usage_fields(usage: TokenUsage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


class ChatRequest(NamedTuple):
    completion: CompletionRequest
    names: dict[str, str]  # see `renaming_fields`
    catalog: ToolCatalog


async def parse_request(api_call: ApiCall, request: RequestFields, model: LoadedModel) -> ChatRequest:
    converter = MessageConverter(system_is_fixed=api_call.system_is_fixed)
    parsed = await api_call.parsed(lambda: _parse(api_call, request, model, converter))
    await converter.read_files(api_call.backend.services, api_call.owner)
    return parsed


def _parse(api_call: ApiCall, request: RequestFields, model: LoadedModel, converter: MessageConverter) -> ChatRequest:
    for message in request.each("messages"):
        converter.add_chat(message)
    if not converter.messages:
        raise invalid("messages", "expected at least one message")
    translator = OpenAiOptions(request, api_call.backend, model)
    catalog = translator.chat_tools()
    translator.format(request.nested_object("response_format"), nested=True)
    translator.effort(request.take("reasoning_effort", str))
    translator.logprobs(bool(request.take("logprobs", bool)), request.take("top_logprobs", int))
    request.refuse_unless("modalities", ["text"])
    request.refuse_unless("echo", False)
    path = without_old_reasoning(converter.messages) if translator.drops_old_reasoning else converter.messages
    path, rule = with_hint(path, verbosity_hint(request)), history_rule(request, path)
    count, options = choice_count(request, api_call.backend), translator.finish(IGNORED, REFUSED)
    completion = CompletionRequest(
        api_call.owner, api_call.route, path, options, converter.images, count, rule=rule, loose=translator.loose
    )
    return ChatRequest(completion, translator.names | {"content": "messages"}, catalog)


class ChatRenderer:
    def __init__(self, api_call: ApiCall, completion: Completion, model: LoadedModel, catalog: ToolCatalog) -> None:
        self._api_call, self._completion, self._model, self._catalog = api_call, completion, model, catalog
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": self._model.name}

    async def whole(self) -> dict[str, Any]:
        async for _ in self._completion.updates():
            pass
        choices = [{"index": index, **self._choice(output)} for index, output in enumerate(self._completion.outputs)]
        return self._head | {"object": "chat.completion", "choices": choices, "usage": self._usage()}

    async def stream(self, count: int, *, with_usage: bool) -> None:
        head = self._head | {"object": "chat.completion.chunk"} | ({"usage": None} if with_usage else {})

        async def send(index: int, delta: dict[str, Any], logprobs: object = None, reason: str | None = None) -> None:
            choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}
            await self._api_call.event(head | {"choices": [choice]})

        for index in range(count):  # the SDKs' stream helpers need each choice's first chunk in index order
            await send(index, {"role": "assistant", "content": ""})
        deltas = [ChoiceDeltas(self._catalog) for _ in range(count)]
        async for index, update in self._completion.updates():
            if delta := deltas[index].of(update):
                await send(index, delta, self._logprobs(update.scores))
            else:
                await self._api_call.keep_alive()
            if update.end:
                await send(index, {}, reason=update.end.finish_reason)
        if with_usage:
            await self._api_call.event(head | {"choices": [], "usage": self._usage()})

    def _choice(self, output: CompletionOutput) -> dict[str, Any]:
        assert output.end
        message: dict[str, Any] = {"role": "assistant", "content": output.text, "refusal": None}
        if output.reasoning:
            message["reasoning_content"] = output.reasoning
        if output.end.calls:
            calls = [_whole_call(call, self._catalog) for call in output.end.calls]
            message |= {"content": output.text or None, "tool_calls": calls}
        return {
            "message": message,
            "logprobs": self._logprobs(output.scores),
            "finish_reason": output.end.finish_reason,
        }

    def _logprobs(self, scores: list[TokenScore]) -> dict[str, Any] | None:
        if self._completion.options.logprobs is None:
            return None
        return {"content": logprobs_of(scores, self._model.vocabulary), "refusal": None}

    def _usage(self) -> dict[str, Any]:
        return usage_fields(self._completion.usage)


class ChoiceDeltas:
    """Turns one choice's updates into deltas."""

    def __init__(self, catalog: ToolCatalog) -> None:
        self._catalog = catalog
        self._inputs: dict[str, CustomInput] = {}  # for each call so far, by its id

    def of(self, update: ReplyUpdate) -> dict[str, Any]:
        delta: dict[str, Any] = {"content": update.text} if update.text or update.scores else {}
        if update.reasoning:
            delta["reasoning_content"] = update.reasoning
        if update.calls:
            delta["tool_calls"] = list(map(self._call, joined_pieces(update.calls)))
        return delta

    def _call(self, piece: CallPiece) -> dict[str, Any]:
        if is_new := piece["id"] not in self._inputs:
            self._inputs[piece["id"]] = CustomInput()
        kind, body = "function", {"arguments": piece["arguments"]}
        if self._catalog[piece["name"]].is_custom:
            kind, body = "custom", {"input": self._inputs[piece["id"]].push(piece["arguments"])}
        call = {"id": piece["id"], "type": kind, kind: {"name": piece["name"], **body}} if is_new else {kind: body}
        return {"index": list(self._inputs).index(piece["id"]), **call}


def _whole_call(call: Call, catalog: ToolCatalog) -> Mapping[str, Any]:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    if not catalog[name].is_custom:
        return call
    return {"id": call["id"], "type": "custom", "custom": {"name": name, "input": CustomInput().push(arguments)}}


async def complete(api_call: ApiCall, generator: Generator) -> dict[str, Any] | None:
    request = RequestFields(api_call.body)
    is_streamed, with_usage = (
        request.take("stream", bool),
        request.nested_object("stream_options").take("include_usage", bool),
    )
    completion_request, names, catalog = await parse_request(api_call, request, generator.model)
    with renaming_fields(names):
        async with run_completion(api_call.backend.services, generator, completion_request) as completion:
            renderer = ChatRenderer(api_call, completion, generator.model, catalog)
            if not is_streamed:
                return await renderer.whole()
            await renderer.stream(completion_request.n, with_usage=bool(with_usage))
    return None
