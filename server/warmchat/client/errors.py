"""The exception that the client raises."""


class ChatError(Exception):
    """`code` is one of the protocol's error codes, or `closed`, `unreachable` or `lost`."""

    def __init__(self, code: str, message: str, *, field: str | None = None, close_code: int | None = None) -> None:
        super().__init__(message)
        self.code, self.field, self.close_code = code, field, close_code
