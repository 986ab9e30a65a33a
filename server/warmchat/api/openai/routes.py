"""The routes that OpenAI's clients call."""

from starlette.routing import BaseRoute, Route, WebSocketRoute

from warmchat.api.common.endpoint import ApiCall, Endpoint, with_model
from warmchat.api.common.errors import ApiError
from warmchat.api.openai import chat, text_completions
from warmchat.api.openai.dialect import OPENAI
from warmchat.api.openai.embeddings import embed
from warmchat.api.openai.models import list_models
from warmchat.api.openai.responses import create
from warmchat.api.openai.responses.compact import compact
from warmchat.api.openai.responses.socket import response_socket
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


async def _unknown(api_call: ApiCall) -> None:
    raise ApiError(
        404,
        "unknown_url",
        "this server has /v1/models, /v1/chat/completions, /v1/responses, /v1/completions and /v1/embeddings",
    )


def openai_routes() -> list[BaseRoute]:
    return [
        Route("/v1/models", Endpoint(list_models, OPENAI), methods=["GET"]),
        Route("/v1/models/{name:path}", Endpoint(list_models, OPENAI), methods=["GET"]),
        Route("/v1/chat/completions", Endpoint(with_model(chat.complete), OPENAI), methods=["POST"]),
        Route("/v1/completions", Endpoint(with_model(text_completions.complete), OPENAI), methods=["POST"]),
        Route("/v1/embeddings", Endpoint(embed, OPENAI), methods=["POST"]),
        Route("/v1/tokenize", Endpoint(with_model(tokenize), OPENAI), methods=["POST"]),
        Route("/v1/responses", Endpoint(with_model(create.post), OPENAI), methods=["POST"]),
        Route("/v1/responses/compact", Endpoint(with_model(compact), OPENAI), methods=["POST"]),
        Route("/v1/responses/{id}", Endpoint(create.one_response, OPENAI), methods=["GET", "DELETE"]),
        WebSocketRoute("/v1/responses", response_socket),
        *(Route(f"/v1/{start}{{rest:path}}", Endpoint(_unknown, OPENAI)) for start in OPENAI_PATHS),
    ]
