"""How OpenAI's routes write errors, and frame a stream."""

from typing import Any

from warmchat.api.common.endpoint import Dialect
from warmchat.api.common.errors import ApiError


def _error_body(error: ApiError) -> dict[str, Any]:
    return {"error": error.fields()}


OPENAI = Dialect("openai", _error_body, keep_alive=": working\n\n", end_of_stream="data: [DONE]\n\n")
