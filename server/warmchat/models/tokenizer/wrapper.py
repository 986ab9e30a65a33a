"""Gives a tokenizer that is already built transformers' interface."""

from typing import Any

from tokenizers import Tokenizer
from transformers import TokenizersBackend


class WrappedTokenizer(TokenizersBackend):
    """Takes its backend as transformers' own tokenizers do. Passing it as `tokenizer_object` would copy it, slowly."""

    def __init__(self, backend: Tokenizer, **settings: Any) -> None:
        self._tokenizer = backend
        super().__init__(**settings)  # type: ignore[no-untyped-call]
