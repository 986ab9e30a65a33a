"""What all HTTP routes share."""

from starlette.responses import JSONResponse, Response

from warmchat.api.backend import Backend

STALLED_SECONDS = 60.0  # how long a client may leave a piece of its body unsent, or of the response unread
PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def error_response(backend: Backend, status: int, code: str, message: str, **details: object) -> Response:
    backend.metrics.errors.labels("http", code).inc()
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return JSONResponse({"code": code, "message": message, **details}, status, headers)
