"""`POST /v1/chat/completions`."""

import secrets
import time
from typing import Any

from warmchat.api.openai.endpoint import ApiCall
from warmchat.api.openai.errors import invalid, renamed
from warmchat.api.openai.fields import Fields
from warmchat.api.openai.messages import Gathered, verbosity_hint, with_hint
from warmchat.api.openai.options import HABITS, Translation
from warmchat.api.openai.scores import logprobs_of
from warmchat.protocol.messages import TokenScore
from warmchat.serving.reply import Update
from warmchat.sessions.answers import Answer, Answers, Question, answering

IGNORED = HABITS | {"store", "prediction"}  # a prediction is only a hint for speed


def _question(api_call: ApiCall, request: Fields) -> tuple[Question, dict[str, str]]:
    services = api_call.backend.services
    is_fixed = services.settings.system_prompt is not None
    gathered = Gathered(system_is_fixed=is_fixed)
    for message in request.each("messages"):
        gathered.add_chat(message)
    if not gathered.messages:
        raise invalid("messages", "expected at least one message")
    ours = Translation(request, services.generator.model)
    for field in ("max_tokens", "max_completion_tokens"):
        ours.put("max_tokens", request.any(field), field)
    ours.tools(nested=True)
    ours.format(request.inner("response_format"), nested=True)
    ours.effort(request.take("reasoning_effort", str), "reasoning_effort")
    ours.logprobs(bool(request.take("logprobs", bool)), request.take("top_logprobs", int))
    request.only("modalities", ["text"])
    path = with_hint(gathered.messages, verbosity_hint(request))
    request.only("functions", [])
    count = request.take("n", int)
    if count is not None and not 1 <= count <= services.settings.max_turns:
        raise invalid("n", f"expected 1 to {services.settings.max_turns} (--max-turns)")
    request.finish(IGNORED)
    return Question(api_call.owner, path, ours.options(), gathered.images, count or 1), ours.names


class Completion:
    def __init__(self, api_call: ApiCall, answers: Answers) -> None:
        self._api_call, self._answers = api_call, answers
        self._model = api_call.backend.services.generator.model
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": self._model.name}

    async def whole(self) -> dict[str, Any]:
        async for _ in self._answers.updates():
            pass
        choices = [{"index": index, **self._choice(answer)} for index, answer in enumerate(self._answers.all)]
        return self._head | {"object": "chat.completion", "choices": choices, "usage": self._usage()}

    async def stream(self, count: int, *, with_usage: bool) -> None:
        head = self._head | {"object": "chat.completion.chunk"} | ({"usage": None} if with_usage else {})

        async def send(index: int, delta: dict[str, Any], logprobs: object = None, reason: str | None = None) -> None:
            choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}
            await self._api_call.event(head | {"choices": [choice]})

        for index in range(count):  # the SDKs' helpers need to meet the choices in order
            await send(index, {"role": "assistant", "content": ""})
        async for index, update in self._answers.updates():
            if delta := _delta(update):
                await send(index, delta, self._logprobs(update.scores))
            elif update.status:
                await self._api_call.events([])
            if update.end:
                await send(index, {}, reason=update.end.told_reason)
        if with_usage:
            await self._api_call.event(head | {"choices": [], "usage": self._usage()})

    def _choice(self, answer: Answer) -> dict[str, Any]:
        assert answer.end
        message: dict[str, Any] = {"role": "assistant", "content": answer.text, "refusal": None}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if answer.end.calls:
            message |= {"content": answer.text or None, "tool_calls": answer.end.calls}
        return {"message": message, "logprobs": self._logprobs(answer.scores), "finish_reason": answer.end.told_reason}

    def _logprobs(self, scores: list[TokenScore]) -> dict[str, Any] | None:
        if self._answers.options.logprobs is None:
            return None
        return {"content": logprobs_of(scores, self._model.vocabulary), "refusal": None}

    def _usage(self) -> dict[str, Any]:
        answers = self._answers
        made = sum(answer.tokens for answer in answers.all)
        return {
            "prompt_tokens": answers.prompt_tokens,
            "completion_tokens": made,
            "total_tokens": answers.prompt_tokens + made,
            "prompt_tokens_details": {"cached_tokens": answers.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": sum(each.reasoning_tokens for each in answers.all)},
        }


def _delta(update: Update) -> dict[str, Any]:
    delta: dict[str, Any] = {"content": update.text} if update.text or update.scores else {}
    if update.reasoning:
        delta["reasoning_content"] = update.reasoning
    if update.end and update.end.calls:
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(update.end.calls)]
    return delta


async def complete(api_call: ApiCall) -> dict[str, Any] | None:
    request = Fields(api_call.body)
    is_streamed, with_usage = request.take("stream", bool), request.inner("stream_options").take("include_usage", bool)
    question, names = _question(api_call, request)
    with renamed(names | {"content": "messages"}):
        async with answering(api_call.backend.services, question) as answers:
            completion = Completion(api_call, answers)
            if not is_streamed:
                return await completion.whole()
            await completion.stream(question.count, with_usage=bool(with_usage))
    return None
