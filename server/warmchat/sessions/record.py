"""A running turn's private record: all that another process needs to carry the reply on."""

import hashlib
from array import array
from dataclasses import dataclass
from typing import Any

from warmchat.prompt.builder import Prompt


def prompt_digest(prompt: Prompt) -> str:
    return hashlib.sha256(array("i", prompt.tokens).tobytes()).hexdigest()[:24]


@dataclass(frozen=True, slots=True)
class TurnRecord:
    options: dict[str, Any]  # resolved, seed included
    date: str  # the day that the template was told it is
    model: str  # the model's fingerprint
    prompt: str  # see `prompt_digest`
    prompt_tokens: int
    opening_length: int  # characters that the reply began with
    dropped: int
    started: float
    reply: bool = True  # or else the turn only scores its prompt
    # Set by each recovery, and cleared by a clean stop. If the next recovery finds no more tokens than this, the
    # server died again without this turn getting anywhere.
    recovered_at: int | None = None
    tried_alone: bool = False
    cancelled: bool = False  # and its server stopped before it could end it
