"""The routes that OpenAI's clients call."""

from typing import Any

from starlette.routing import BaseRoute, Route, WebSocketRoute

from warmchat.api.common.endpoint import ApiCall, Endpoint
from warmchat.api.common.errors import ApiError
from warmchat.api.openai import chat, responses, text_completions
from warmchat.api.openai.dialect import OPENAI
from warmchat.api.openai.response_socket import response_socket
from warmchat.api.openai.tokenize import tokenize

OPENAI_PATHS = (  # an unknown URL under one of these gets a 404 in OpenAI's format
    "models",
    "chat",
    "responses",
    "completions",
    "tokenize",
    "embeddings",
    "conversations",
    "moderations",
    "files",
    "audio",
    "images",
)


async def _models(api_call: ApiCall) -> dict[str, Any]:
    """Anthropic's clients use this path too, so each entry also has their fields."""
    name, context = api_call.backend.model.name, api_call.backend.model.context
    model: dict[str, Any] = {"id": name, "object": "model", "created": 0, "owned_by": "warmchat"}
    model |= {"type": "model", "display_name": name, "lifecycle": "active", "created_at": "1970-01-01T00:00:00Z"}
    model |= dict.fromkeys(("context_length", "max_model_len", "max_input_tokens"), context)
    if (wanted := api_call.request.path_params.get("name")) and wanted != name:
        raise ApiError(404, "model_not_found", f"this server's one model is {name}", "model")
    return (
        model if wanted else {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}
    )


async def _unknown(api_call: ApiCall) -> None:
    raise ApiError(
        404, "unknown_url", "this server has /v1/models, /v1/chat/completions, /v1/responses and /v1/completions"
    )


def openai_routes() -> list[BaseRoute]:
    return [
        Route("/v1/models", Endpoint(_models, OPENAI), methods=["GET"]),
        Route("/v1/models/{name:path}", Endpoint(_models, OPENAI), methods=["GET"]),
        Route("/v1/chat/completions", Endpoint(chat.complete, OPENAI), methods=["POST"]),
        Route("/v1/completions", Endpoint(text_completions.complete, OPENAI), methods=["POST"]),
        Route("/v1/tokenize", Endpoint(tokenize, OPENAI), methods=["POST"]),
        Route("/v1/responses", Endpoint(responses.post, OPENAI), methods=["POST"]),
        Route("/v1/responses/{id}", Endpoint(responses.one_response, OPENAI), methods=["GET", "DELETE"]),
        WebSocketRoute("/v1/responses", response_socket),
        *(Route(f"/v1/{start}{{rest:path}}", Endpoint(_unknown, OPENAI)) for start in OPENAI_PATHS),
    ]
