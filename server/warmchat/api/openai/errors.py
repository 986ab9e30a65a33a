"""Errors in OpenAI's shapes."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from warmchat.api.auth import BadToken
from warmchat.metrics import Metrics
from warmchat.protocol.errors import Code, Refusal
from warmchat.store.interface import StoreUnavailable

log = logging.getLogger(__name__)

CODES: dict[Code, tuple[int, str]] = {
    "bad_frame": (400, "invalid_json"),
    "invalid": (400, "invalid_value"),
    "unsupported": (400, "unsupported_parameter"),
    "context_overflow": (400, "context_length_exceeded"),
    "busy": (409, "conflict"),
    "rate_limited": (429, "rate_limit_exceeded"),
    "overloaded": (503, "server_overloaded"),
}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message.replace(param, _indexed(param), 1) if param else message)
        self.status, self.code, self.param = status, code, param and _indexed(param)
        self._is_counted = False

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, Refusal):
            field = error.details.get("field")
            message = str(error).replace("the frame", "the request")
            return cls(*CODES.get(error.code, (500, "server_error")), message, str(field) if field else None)
        if isinstance(error, BadToken):
            return cls(401, "invalid_api_key", str(error))
        if isinstance(error, StoreUnavailable):
            log.warning("A request was refused: %s", error)
            return cls(503, "store_unavailable", "the session store is unavailable: try again")
        log.error("Handling a request failed", exc_info=error)
        return cls(500, "server_error", "the server failed to handle this request; its log has the cause")

    def counted(self, metrics: Metrics) -> "ApiError":
        """Once, though a response that fails is also raised to its route."""
        if not self._is_counted:
            metrics.errors.labels("openai", self.code).inc()
        self._is_counted = True
        return self

    def fields(self) -> dict[str, Any]:
        kind = (
            "server_error"
            if self.status >= 500
            else "rate_limit_error"
            if self.status == 429
            else "invalid_request_error"
        )
        return {"message": str(self), "type": kind, "param": self.param, "code": self.code}


def _indexed(field: str) -> str:
    return re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", field)


def invalid(field: str, reason: str) -> Refusal:
    return Refusal("invalid", f"{field}: {reason}", field=field)


def unsupported(field: str, reason: str = "this server does not support it") -> Refusal:
    return Refusal("unsupported", f"{field}: {reason}", field=field)


@contextmanager
def renamed(names: Mapping[str, str]) -> Iterator[None]:
    """Make refusals name the request's own fields. `names` maps the start of one of our fields; "" starts them all."""
    try:
        yield
    except Refusal as refusal:
        ours = str(refusal.details.get("field") or "")
        starts = [start for start in names if not start or f"{ours}.".startswith(f"{start}.")]
        if not starts:
            raise
        start = max(starts, key=len)
        theirs = ".".join(filter(None, [names[start], ours[len(start) :].lstrip(".")]))
        raise Refusal(refusal.code, f"{theirs}: {str(refusal).removeprefix(f'{ours}: ')}", field=theirs) from None
