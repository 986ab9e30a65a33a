"""Rewrites the values that other servers give a meaning, such as -1 for "no limit", as native ones."""

import json
from contextlib import suppress
from typing import Any

from warmchat.api.common.errors import invalid
from warmchat.api.common.foreign_fields import RANGE_NAMES
from warmchat.serving.generator import random_seed

BAN = -100


def native_value(option: str, name: str, value: Any) -> Any:
    """`name` is the request's name for the option. A value that makes no sense is left for `Options` to refuse."""
    match option, value:
        case "seed", -1:
            return random_seed()
        case ("max_tokens", -1 | -2) | ("reasoning_tokens", -1):  # "no limit", and "fill the context"
            return None
        case "top_k", -1:
            return 0
        case "penalty_last_n", 0 if name in RANGE_NAMES:
            return -1
        case "dry_penalty_last_n", 0 if name == "dry_range":
            return -1
        case "dry_base", int() | float() if value < 1:  # llama.cpp takes its default
            return None
        case "stop", str() | list():
            return [stop for stop in ([value] if isinstance(value, str) else value) if stop != ""]
        case "dry_sequence_breakers", str() | list():
            return _breakers(value)
        case "json_schema", {} if not value and name == "guided_json":
            return None
    return value


def _breakers(given: str | list[Any]) -> Any:
    """SillyTavern sends the list as a string of JSON."""
    breakers: Any = given
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            breakers = json.loads(given or "[]")
    return [each for each in breakers if each != ""] if isinstance(breakers, list) else given


def split_biases(pairs: list[Any], field: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """llama.cpp's list of `[token or text, bias or false]`, as `logit_bias` and `word_bias`."""
    by_token: dict[str, Any] = {}
    by_word: dict[str, Any] = {}
    for index, pair in enumerate(pairs):
        match pair:
            case [int() | str() as key, bias]:
                (by_word if isinstance(key, str) else by_token)[str(key)] = BAN if bias is False else bias
            case _:
                raise invalid(f"{field}.{index}", "expected a token id or a text, and its bias")
    return by_token, by_word
