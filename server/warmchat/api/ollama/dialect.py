"""How Ollama's routes name models, write errors and durations, and frame a stream."""

from typing import Any

from warmchat.api.common.endpoint import ApiCall, Dialect, Endpoint, Handler
from warmchat.api.common.errors import ApiError
from warmchat.api.common.fields import RequestFields
from warmchat.protocol.codecs import JSON

DEFAULT_TAG = ":latest"  # clients add it to a name that has no tag


def _error_body(error: ApiError) -> dict[str, Any]:
    return {"error": str(error)}


def _line(event: dict[str, Any]) -> str:
    return f"{JSON.encode(event)!s}\n"


# Clients parse every line, even an empty one, so a quiet stream gets a space before its next line.
OLLAMA = Dialect("ollama", _error_body, " ", end_of_stream="", framed=_line, stream_type="application/x-ndjson")


def is_streamed(request: RequestFields) -> bool:
    return request.take("stream", bool) is not False


def nanoseconds(seconds: float) -> int:
    """Never 0, as clients divide by it."""
    return max(1, round(seconds * 1e9))


def ollama_endpoint(handler: Handler) -> Endpoint:
    """The handler finds the model's name in `model`, without a tag that the client has added."""

    async def handle(api_call: ApiCall) -> dict[str, Any] | None:
        name = api_call.body.get("model") or api_call.body.pop("name", None)
        if isinstance(name, str):
            api_call.body["model"] = (
                name if name in api_call.backend.models.allowed.names else name.removesuffix(DEFAULT_TAG)
            )
        return await handler(api_call)

    return Endpoint(handle, OLLAMA)
