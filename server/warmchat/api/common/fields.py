"""Reads the fields of a request one by one, and refuses by name whatever is left over."""

from collections.abc import Collection, Iterator
from typing import Any, TypeVar

from warmchat.api.common.errors import invalid, unsupported
from warmchat.protocol.model import LONGEST_ECHO, suggestion

Kind = TypeVar("Kind")

KINDS = {str: "a string", bool: "a boolean", int: "an integer", list: "an array", dict: "an object"}


class RequestFields:
    """A JSON object whose fields are consumed as they are read. A null counts as an absent field."""

    def __init__(self, given: Any, place: str = "") -> None:
        if not isinstance(given, dict):
            raise invalid(place, "expected an object")
        self.given, self.place = given, place
        self._unread = {name: value for name, value in given.items() if value is not None}
        self._known: set[str] = set()

    def name(self, field: str) -> str:
        return f"{self.place}.{field}" if self.place else field

    def any(self, field: str) -> Any:
        self._known.add(field)
        return self._unread.pop(field, None)

    def take(self, field: str, kind: type[Kind]) -> Kind | None:
        value = self.any(field)
        if value is not None and type(value) is not kind:
            raise invalid(self.name(field), f"expected {KINDS[kind]}")
        return value

    def require(self, field: str, kind: type[Kind]) -> Kind:
        if (value := self.take(field, kind)) is None:
            raise invalid(self.name(field), "it is required")
        return value

    def nested_object(self, field: str) -> "RequestFields":
        return RequestFields(self.take(field, dict) or {}, self.name(field))

    def each(self, field: str) -> Iterator["RequestFields"]:
        return (
            RequestFields(item, f"{self.name(field)}.{index}")
            for index, item in enumerate(self.take(field, list) or ())
        )

    def refuse_unless(self, field: str, *harmless: Any) -> None:
        """Refuse a field for an unsupported feature, unless it has one of the `harmless` values."""
        if (value := self.any(field)) is not None and value not in harmless:
            raise unsupported(self.name(field))

    def unread(self, ignored: Collection[str] = ()) -> list[str]:
        return [field for field in self._unread if field not in ignored]

    def finish(self, ignored: Collection[str] = ()) -> None:
        """Refuse any field that has not been read and is not `ignored`."""
        for field in self.unread(ignored):
            reason = f"this server does not support it{suggestion(field, self._known)}"
            raise unsupported(self.name(field[:LONGEST_ECHO]), reason)
