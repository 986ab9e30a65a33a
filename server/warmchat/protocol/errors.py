"""Error codes and close codes."""

from enum import IntEnum
from typing import Any, Literal

Code = Literal[
    "bad_frame",
    "invalid",
    "unsupported",
    "forbidden",
    "busy",
    "duplicate_turn",
    "unknown_parent",
    "context_overflow",
    "rate_limited",
    "overloaded",
    "model_unavailable",
    "cancelled",
    "store_unavailable",
    "session_damaged",
    "internal",
]


class Close(IntEnum):
    TOO_LARGE = 1009
    RESTARTING = 1012
    TRY_AGAIN = 1013
    NO_HELLO = 4400
    BAD_TOKEN = 4401
    FOREIGN_ORIGIN = 4403
    DELETED = 4404
    TOO_SLOW = 4408
    TOO_MANY_SOCKETS = 4429


FATAL = frozenset({Close.TOO_LARGE, Close.NO_HELLO, Close.BAD_TOKEN, Close.FOREIGN_ORIGIN, Close.DELETED})


class Refusal(Exception):
    """The server rejects a frame or request. `details` become extra fields of the `error` frame."""

    def __init__(self, code: Code, message: str, **details: str | int | None) -> None:
        super().__init__(message)
        self.code, self.details = code, details

    def frame(self, turn: str | None = None) -> dict[str, Any]:
        optional = {name: value for name, value in {"turn": turn, **self.details}.items() if value is not None}
        return {"type": "error", "code": self.code, "message": str(self), **optional}


def bad_option(code: Code, name: str, reason: str) -> Refusal:
    return Refusal(code, f"options.{name}: {reason}", field=f"options.{name}")
