"""An error with its HTTP status, and the code that OpenAI would give it."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from warmchat.api.auth import BadToken
from warmchat.api.jwks import KeysUnavailable
from warmchat.metrics import Metrics
from warmchat.protocol.errors import Code, Refusal
from warmchat.store.interface import SessionDamaged, StoreUnavailable

log = logging.getLogger(__name__)

CODES: dict[Code, tuple[int, str]] = {
    "bad_frame": (400, "invalid_json"),
    "invalid": (400, "invalid_value"),
    "unsupported": (400, "unsupported_parameter"),
    "context_overflow": (400, "context_length_exceeded"),
    "model_unavailable": (400, "model_unavailable"),
    "forbidden": (403, "forbidden"),
    "busy": (409, "conflict"),
    "rate_limited": (429, "rate_limit_exceeded"),
    "overloaded": (503, "server_overloaded"),
}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message.replace(param, _indexed(param), 1) if param else message)
        self.status, self.code, self.param = status, code, _indexed(param) if param else None
        self._is_reported = False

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
        if isinstance(error, KeysUnavailable):
            return cls(503, "server_error", str(error))
        if isinstance(error, SessionDamaged):
            return cls(409, "session_damaged", str(error))
        if isinstance(error, StoreUnavailable):
            log.warning("A request could not use the store: %s", error)
            return cls(503, "store_unavailable", "the session store is unavailable: try again")
        log.error("Handling a request failed", exc_info=error)
        return cls(500, "server_error", "the server failed to handle this request; its log has the cause")

    def reported(self, metrics: Metrics, api: str, route: str) -> "ApiError":
        """Count and log this error, only once even if it is both sent as an event and raised."""
        if not self._is_reported:
            metrics.errors.labels(api, self.code).inc()
            field = self.param and re.split(r"[.\[]", self.param)[0]  # the rest may be a client's text
            details = {"route": route, "status": self.status, "code": self.code, "field": field}
            log.info("A request was refused", extra=details)
        self._is_reported = True
        return self

    def fields(self) -> dict[str, Any]:
        if self.status >= 500:
            kind = "server_error"
        elif self.status == 429:
            kind = "rate_limit_error"
        else:
            kind = "invalid_request_error"
        return {"message": str(self), "type": kind, "param": self.param, "code": self.code}


def _indexed(field: str) -> str:
    """`messages.0.role` becomes `messages[0].role`."""
    return re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", field)


def invalid(field: str, reason: str) -> Refusal:
    return Refusal("invalid", f"{field}: {reason}", field=field)


def unsupported(field: str, reason: str = "this server does not support it") -> Refusal:
    return Refusal("unsupported", f"{field}: {reason}", field=field)


@contextmanager
def renaming_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Rewrite a refusal to name the request's field in place of the native one.

    `names` maps a prefix of a native field's path to the request's. The longest prefix wins, and "" matches every
    field.
    """
    try:
        yield
    except Refusal as refusal:
        native_field = str(refusal.details.get("field") or "")
        prefixes = [prefix for prefix in names if not prefix or f"{native_field}.".startswith(f"{prefix}.")]
        if not prefixes:
            raise
        prefix = max(prefixes, key=len)
        request_field = ".".join(filter(None, [names[prefix], native_field[len(prefix) :].lstrip(".")]))
        raise Refusal(
            refusal.code, f"{request_field}: {str(refusal).removeprefix(f'{native_field}: ')}", field=request_field
        ) from None
