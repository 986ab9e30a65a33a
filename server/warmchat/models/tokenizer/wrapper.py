"""Gives a tokenizer that is already built transformers' interface."""

from typing import Any

from tokenizers import Tokenizer
from transformers import TokenizersBackend


class WrappedTokenizer(TokenizersBackend):
    """Takes its backend as transformers' own tokenizers do. Passing it as `tokenizer_object` would copy it, slowly."""

    def __init__(self, backend: Tokenizer, **settings: Any) -> None:
        self._tokenizer = backend
        super().__init__(**settings)  # type: ignore[no-untyped-call]


def settings_of(tokenizer: Any) -> dict[str, Any]:
    """What a `WrappedTokenizer` needs, beside its backend, to stand in for this one."""
    templates = {name: getattr(tokenizer, name, None) for name in ("chat_template", "response_template")}
    return {**tokenizer.special_tokens_map, **templates}
