"""The routes that Ollama's clients call."""

from functools import partial
from typing import Any

from starlette.routing import BaseRoute, Route

from warmchat.api.common.endpoint import ApiCall
from warmchat.api.common.errors import ApiError
from warmchat.api.ollama import embeddings, models
from warmchat.api.ollama.dialect import ollama_endpoint
from warmchat.api.ollama.pull import pull
from warmchat.api.ollama.replies import CHAT, GENERATE, reply

API_VERSION = "0.24.0"  # of Ollama. Clients compare it with the version that added a feature that they need.


async def _version(api_call: ApiCall) -> dict[str, Any]:
    return {"version": API_VERSION}


async def _unknown(api_call: ApiCall) -> None:
    names = "chat, generate, embed, embeddings, tags, show, ps, pull and version"
    raise ApiError(404, "unknown_url", f"under /api/, this server has {names}")


def ollama_routes() -> list[BaseRoute]:
    return [
        Route("/api/chat", ollama_endpoint(partial(reply, CHAT)), methods=["POST"]),
        Route("/api/generate", ollama_endpoint(partial(reply, GENERATE)), methods=["POST"]),
        Route("/api/embed", ollama_endpoint(embeddings.embed), methods=["POST"]),
        Route("/api/embeddings", ollama_endpoint(embeddings.embed_one), methods=["POST"]),
        Route("/api/tags", ollama_endpoint(models.tags), methods=["GET"]),
        Route("/api/ps", ollama_endpoint(models.running), methods=["GET"]),
        Route("/api/show", ollama_endpoint(models.show), methods=["POST"]),
        Route("/api/pull", ollama_endpoint(pull), methods=["POST"]),
        Route("/api/version", ollama_endpoint(_version), methods=["GET"]),
        Route("/api/{rest:path}", ollama_endpoint(_unknown)),
    ]
