"""The pydantic base class for client input, and validation errors that name the offending field."""

import difflib
from collections.abc import Iterable
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from warmchat.protocol.errors import Code, Refusal

LONGEST_ECHO = 64


def fault(code: Code, field: str, message: str) -> PydanticCustomError:
    """Build an error for a validator to raise. `field` is a path relative to the value being validated."""
    return PydanticCustomError("refusal", "{text}", {"text": message, "code": code, "field": field[:LONGEST_ECHO]})


def suggestion(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name[:LONGEST_ECHO], list(known), n=1, cutoff=0.5)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


class Model(BaseModel):
    """Rejects wrong types and unknown fields. A null field is treated as absent."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    ignored: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name in given:
            if name not in cls.model_fields and name not in cls.ignored:
                raise fault("invalid", name, f"unknown field{suggestion(name, cls.model_fields)}")
        return {name: value for name, value in given.items() if value is not None and name in cls.model_fields}

    @classmethod
    def parse(cls, given: Any) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
        context = first.get("ctx", {}) if first["type"] == "refusal" else {}
        field = ".".join(str(part) for part in (*first["loc"], context.get("field", "")) if part != "")
        text = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise Refusal(context.get("code", "invalid"), f"{field}: {text}" if field else text, field=field or None)

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)
