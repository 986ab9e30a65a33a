"""Validates finished JSON against its schema. A grammar alone is not exact: for example, it lets a key repeat."""

import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

MAX_SECONDS = 2.0  # a client can write a schema or a pattern whose check never ends

Keyword = Callable[[Any, Any, Any, Any], Iterator[ValidationError]]


class _TimedKeywords:
    """Replaces the schema keywords that can run for long, since Python's `re` cannot be timed out or interrupted."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + MAX_SECONDS

    def keywords(self) -> dict[str, Keyword]:
        return {
            "$ref": self._reference,
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._other_properties,
            # The grammar enforces this exactly, whereas jsonschema would check it in floating point.
            "multipleOf": lambda *_: iter(()),
        }

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left

    def _matches(self, pattern: str, text: str) -> bool:
        return regex.search(pattern, text, timeout=self._seconds_left(), concurrent=True) is not None

    def _reference(self, *arguments: Any) -> Iterator[ValidationError]:
        self._seconds_left()
        yield from Draft202012Validator.VALIDATORS["$ref"](*arguments)

    def _pattern(self, validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
        if isinstance(value, str) and not self._matches(pattern, value):
            yield ValidationError("a string does not match its pattern")

    def _pattern_properties(self, validator: Any, rules: Any, value: Any, schema: Any) -> Iterator[ValidationError]:
        if not isinstance(value, dict):
            return
        for key, item in value.items():
            for pattern, rule in rules.items():
                if self._matches(pattern, key):
                    yield from validator.descend(item, rule, path=key)

    def _other_properties(self, validator: Any, rule: Any, value: Any, schema: Any) -> Iterator[ValidationError]:
        named, patterns = schema.get("properties", {}), schema.get("patternProperties", {})
        if not isinstance(value, dict):
            return
        for key, item in value.items():
            if key not in named and not any(self._matches(pattern, key) for pattern in patterns):
                yield from validator.descend(item, rule, path=key)


def _without_dialects(value: Any) -> Any:
    """Remove `$schema` keys, which would make jsonschema switch back to its own, untimed keywords."""
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if key != "$schema" or not isinstance(item, str)}
        return {key: item if key in ("const", "enum") else _without_dialects(item) for key, item in kept.items()}
    return list(map(_without_dialects, value)) if isinstance(value, list) else value


def violation(text: str, schema: dict[str, Any]) -> str | None:
    """What is wrong with `text`, if anything. Call it on a worker thread."""
    try:
        checker = validators.extend(Draft202012Validator, _TimedKeywords().keywords())
        error = next(checker(_without_dialects(schema), registry=Registry()).iter_errors(json.loads(text)), None)
    except Exception as failure:  # the library raises whatever an odd schema leads it to
        return f"it could not be checked against its schema ({type(failure).__name__})"
    return f"it breaks its schema's {error.validator} at {error.json_path[:100]}" if error else None
