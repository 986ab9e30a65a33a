"""`POST /v1/chat/completions`."""

import secrets
import time
from typing import Any

from warmchat.api.openai.endpoint import ApiCall
from warmchat.api.openai.errors import invalid, renaming_fields
from warmchat.api.openai.fields import Fields
from warmchat.api.openai.messages import MessageConverter, verbosity_hint, with_hint
from warmchat.api.openai.options import IGNORED_FIELDS, OptionTranslator
from warmchat.api.openai.scores import logprobs_of
from warmchat.protocol.messages import TokenScore
from warmchat.serving.updates import ReplyUpdate
from warmchat.sessions.completions import Completion, CompletionOutput, CompletionRequest, run_completion

IGNORED = IGNORED_FIELDS | {"store", "prediction"}  # a prediction is only a hint for speed


def _parse_request(api_call: ApiCall, request: Fields) -> tuple[CompletionRequest, dict[str, str]]:
    settings = api_call.backend.settings
    is_fixed = settings.system_prompt is not None
    converter = MessageConverter(system_is_fixed=is_fixed)
    for message in request.each("messages"):
        converter.add_chat(message)
    if not converter.messages:
        raise invalid("messages", "expected at least one message")
    translator = OptionTranslator(request, api_call.backend.model)
    for field in ("max_tokens", "max_completion_tokens"):
        translator.put("max_tokens", request.any(field), field)
    translator.tools(nested=True)
    translator.format(request.nested_object("response_format"), nested=True)
    translator.effort(request.take("reasoning_effort", str), "reasoning_effort")
    translator.logprobs(bool(request.take("logprobs", bool)), request.take("top_logprobs", int))
    request.refuse_unless("modalities", ["text"])
    path = with_hint(converter.messages, verbosity_hint(request))
    request.refuse_unless("functions", [])
    count = request.take("n", int)
    if count is not None and not 1 <= count <= settings.max_turns:
        raise invalid("n", f"expected 1 to {settings.max_turns} (--max-turns)")
    request.finish(IGNORED)
    return CompletionRequest(api_call.owner, path, translator.options(), converter.images, count or 1), translator.names


class ChatRenderer:
    def __init__(self, api_call: ApiCall, completion: Completion) -> None:
        self._api_call, self._completion = api_call, completion
        self._model = api_call.backend.model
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
        async for index, update in self._completion.updates():
            if delta := _delta(update):
                await send(index, delta, self._logprobs(update.scores))
            elif update.status:
                await self._api_call.events([])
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
            message |= {"content": output.text or None, "tool_calls": output.end.calls}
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
        usage = self._completion.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.total_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }


def _delta(update: ReplyUpdate) -> dict[str, Any]:
    delta: dict[str, Any] = {"content": update.text} if update.text or update.scores else {}
    if update.reasoning:
        delta["reasoning_content"] = update.reasoning
    if update.end and update.end.calls:
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(update.end.calls)]
    return delta


async def complete(api_call: ApiCall) -> dict[str, Any] | None:
    request = Fields(api_call.body)
    is_streamed, with_usage = (
        request.take("stream", bool),
        request.nested_object("stream_options").take("include_usage", bool),
    )
    completion_request, names = _parse_request(api_call, request)
    with renaming_fields(names | {"content": "messages"}):
        async with run_completion(api_call.backend.services, completion_request) as completion:
            renderer = ChatRenderer(api_call, completion)
            if not is_streamed:
                return await renderer.whole()
            await renderer.stream(completion_request.n, with_usage=bool(with_usage))
    return None
