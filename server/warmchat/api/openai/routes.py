"""The routes that OpenAI's clients call."""

from typing import Any

from starlette.routing import BaseRoute, Route, WebSocketRoute

from warmchat.api.openai import chat, responses
from warmchat.api.openai.endpoint import ApiCall, Endpoint
from warmchat.api.openai.errors import ApiError
from warmchat.api.openai.response_socket import response_socket

OPENAI_PATHS = (  # an unknown URL under one of these gets a 404 in OpenAI's format
    "models",
    "chat",
    "responses",
    "completions",
    "embeddings",
    "conversations",
    "moderations",
    "files",
    "audio",
    "images",
)


async def _models(api_call: ApiCall) -> dict[str, Any]:
    name, wanted = api_call.backend.model.name, api_call.request.path_params.get("name")
    model = {"id": name, "object": "model", "created": 0, "owned_by": "warmchat"}
    if wanted and wanted != name:
        raise ApiError(404, "model_not_found", f"this server's one model is {name}", "model")
    return model if wanted else {"object": "list", "data": [model]}


async def _unknown(api_call: ApiCall) -> None:
    raise ApiError(404, "unknown_url", "this server has /v1/models, /v1/chat/completions and /v1/responses")


def openai_routes() -> list[BaseRoute]:
    return [
        Route("/v1/models", Endpoint(_models), methods=["GET"]),
        Route("/v1/models/{name:path}", Endpoint(_models), methods=["GET"]),
        Route("/v1/chat/completions", Endpoint(chat.complete), methods=["POST"]),
        Route("/v1/responses", Endpoint(responses.post), methods=["POST"]),
        Route("/v1/responses/{id}", Endpoint(responses.one_response), methods=["GET", "DELETE"]),
        WebSocketRoute("/v1/responses", response_socket),
        *(Route(f"/v1/{start}{{rest:path}}", Endpoint(_unknown)) for start in OPENAI_PATHS),
    ]
