"""The routes that Anthropic's clients call."""

from typing import Any

from starlette.routing import BaseRoute, Route

from warmchat.api.anthropic.events import MessageEvents
from warmchat.api.anthropic.request import parse_request
from warmchat.api.common.endpoint import ApiCall, Dialect, Endpoint, with_model
from warmchat.api.common.errors import ApiError, renaming_fields
from warmchat.api.common.fields import RequestFields
from warmchat.protocol.errors import Refusal
from warmchat.serving.generator import Generator
from warmchat.sessions.completions import build_prompt, run_completion

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def _error_body(error: ApiError) -> dict[str, Any]:
    kind = ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}, "request_id": None}


ANTHROPIC = Dialect("anthropic", _error_body, keep_alive='event: ping\ndata: {"type":"ping"}\n\n', end_of_stream="")


async def _messages(api_call: ApiCall, generator: Generator) -> dict[str, Any] | None:
    fields = RequestFields(api_call.body)
    is_streamed = fields.take("stream", bool)
    request = await parse_request(api_call, fields, generator.model)
    try:
        with renaming_fields(request.names):
            async with run_completion(api_call.backend.services, generator, request.completion) as completion:
                events = MessageEvents(completion, generator.model, shows_thinking=request.shows_thinking)
                if is_streamed:
                    await api_call.events([events.start()])
                async for _, update in completion.updates():
                    if is_streamed:
                        await api_call.events(events.on_update(update))
                if not is_streamed:
                    return events.whole()
                await api_call.events(events.end())
    except Refusal as refusal:
        if refusal.code != "context_overflow":
            raise
        # Agents look for these words, and then compact their history.
        counts = f"{refusal.details['prompt_tokens']} tokens > {generator.model.context - 1} maximum"
        raise Refusal(refusal.code, f"prompt is too long: {counts}") from None
    return None


async def _count_tokens(api_call: ApiCall, generator: Generator) -> dict[str, Any]:
    request = await parse_request(api_call, RequestFields(api_call.body), generator.model)
    try:
        with renaming_fields(request.names):
            prompt = await build_prompt(api_call.backend.services, generator, request.completion)
        return {"input_tokens": len(prompt.tokens)}
    except Refusal as refusal:
        if refusal.code != "context_overflow":
            raise
        return {"input_tokens": refusal.details["prompt_tokens"]}


async def _unknown(api_call: ApiCall) -> None:
    raise ApiError(404, "unknown_url", "this server has POST /v1/messages and /v1/messages/count_tokens")


def anthropic_routes() -> list[BaseRoute]:
    return [
        Route("/v1/messages", Endpoint(with_model(_messages), ANTHROPIC), methods=["POST"]),
        Route("/v1/messages/count_tokens", Endpoint(with_model(_count_tokens), ANTHROPIC), methods=["POST"]),
        Route("/v1/messages{rest:path}", Endpoint(_unknown, ANTHROPIC)),
    ]
