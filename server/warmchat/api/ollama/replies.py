"""`POST /api/chat` and `POST /api/generate`."""

import json
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

from warmchat.api.common.endpoint import ApiCall, model_for
from warmchat.api.common.errors import renaming_fields
from warmchat.api.common.fields import RequestFields
from warmchat.api.common.scores import logprobs_of
from warmchat.api.ollama.context import context_of
from warmchat.api.ollama.dialect import is_streamed, nanoseconds
from warmchat.api.ollama.request import OllamaRequest, parse_chat, parse_generate
from warmchat.protocol.messages import Call, Message, TokenScore
from warmchat.serving.model import LoadedModel
from warmchat.sessions.completion_output import CompletionOutput
from warmchat.sessions.completions import Completion, run_completion

Chunk = dict[str, Any]


class Kind(NamedTuple):
    """What the two routes differ in."""

    input: str  # without this field, a request only loads its model
    parse: Callable[[ApiCall, LoadedModel], OllamaRequest]
    body: Callable[[str, str, Sequence[Call]], Chunk]  # from text, reasoning and calls
    has_context: bool


def _call(index: int, call: Call) -> dict[str, Any]:
    name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
    return {"id": call["id"], "function": {"index": index, "name": name, "arguments": arguments}}


def _chat_body(text: str, reasoning: str, calls: Sequence[Call]) -> Chunk:
    optional = {"thinking": reasoning, "tool_calls": [_call(*each) for each in enumerate(calls)]}
    return {"message": {"role": "assistant", "content": text} | {name: each for name, each in optional.items() if each}}


def _generate_body(text: str, reasoning: str, calls: Sequence[Call]) -> Chunk:
    return {"response": text} | ({"thinking": reasoning} if reasoning else {})


CHAT = Kind("messages", parse_chat, _chat_body, has_context=False)
GENERATE = Kind("prompt", parse_generate, _generate_body, has_context=True)


def _head(model: str) -> Chunk:
    return {"model": model, "created_at": datetime.now(UTC).isoformat().replace("+00:00", "Z")}


class ReplyRenderer:
    def __init__(self, api_call: ApiCall, kind: Kind, model: LoadedModel, arrived: float) -> None:
        self._api_call, self._kind, self._model = api_call, kind, model
        self._arrived, self._loaded = arrived, time.monotonic()

    async def whole(self, completion: Completion) -> Chunk:
        async for _ in completion.updates():
            pass
        output = completion.outputs[0]
        assert output.end
        return self._chunk(output.text, output.reasoning, output.end.calls, output.scores) | self._ending(output)

    async def stream(self, completion: Completion) -> Chunk:
        """Returns the last chunk, unsent. Calls are sent whole, once the reply has ended."""
        async for _, update in completion.updates():
            calls = update.end.calls if update.end else []
            if update.text or update.reasoning or update.scores or calls:
                await self._api_call.event(self._chunk(update.text, update.reasoning, calls, update.scores))
            else:
                await self._api_call.keep_alive()
        return self._chunk("", "", [], []) | self._ending(completion.outputs[0])

    def _chunk(self, text: str, reasoning: str, calls: Sequence[Call], scores: list[TokenScore]) -> Chunk:
        logprobs = {"logprobs": logprobs_of(scores, self._model.vocabulary)} if scores else {}
        return _head(self._model.name) | self._kind.body(text, reasoning, calls) | {"done": False} | logprobs

    def _ending(self, output: CompletionOutput) -> Chunk:
        assert output.end
        now = time.monotonic()
        first_token_at = output.first_token_at or now
        return {
            "done": True,
            "done_reason": output.end.reason,
            "total_duration": nanoseconds(now - self._arrived),
            "load_duration": nanoseconds(self._loaded - self._arrived),
            "prompt_eval_count": output.usage.prompt_tokens,
            "prompt_eval_duration": nanoseconds(first_token_at - self._loaded),
            "eval_count": output.usage.completion_tokens,
            "eval_duration": nanoseconds(now - first_token_at),
        }


async def _load(api_call: ApiCall, kind: Kind) -> Chunk:
    """`keep_alive: 0` asks to unload the model. Other clients may want it, so it stays until its memory is needed."""
    backend, is_unloading = api_call.backend, api_call.body.get("keep_alive") in (0, "0", "0s", "0m")
    if not is_unloading:
        async with model_for(backend, api_call.owner, api_call.body):
            pass
    ending = {"done": True, "done_reason": "unload" if is_unloading else "load"}
    return _head(backend.models.allowed.or_default(api_call.body.get("model"))) | kind.body("", "", []) | ending


async def reply(kind: Kind, api_call: ApiCall) -> Chunk | None:
    arrived, services, streams = time.monotonic(), api_call.backend.services, is_streamed(RequestFields(api_call.body))
    if api_call.body.get(kind.input) in (None, "", []):
        last = await _load(api_call, kind)
    else:
        async with model_for(api_call.backend, api_call.owner, api_call.body) as generator:
            renderer = ReplyRenderer(api_call, kind, generator.model, arrived)
            request, names = await api_call.parsed(partial(kind.parse, api_call, generator.model))
            with renaming_fields(names):
                async with run_completion(services, generator, request) as completion:
                    last = await (renderer.stream if streams else renderer.whole)(completion)
        if kind.has_context and request.raw_prompt is None:
            answer = Message(id="", parent="", turn="", role="assistant", content=completion.outputs[0].text)
            last["context"] = await api_call.parsed(partial(context_of, [*request.path, answer]))
    if not streams:
        return last
    await api_call.event(last)
    return None
