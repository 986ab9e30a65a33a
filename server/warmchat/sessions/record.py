"""A running turn's stored record: all that another process needs to resume the reply.

Its field names are a stored format.
"""

import hashlib
from array import array
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from warmchat.prompt.builder import Prompt
from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import Message, text_of
from warmchat.protocol.options import Options
from warmchat.serving.job import Job


def prompt_digest(prompt: Prompt) -> str:
    return hashlib.sha256(array("i", prompt.tokens).tobytes()).hexdigest()[:24]


@dataclass(frozen=True, slots=True)
class TurnRecord:
    options: dict[str, Any]  # resolved, seed included
    date: str  # the day that the template was told it is
    model: str  # the model's fingerprint
    prompt: str  # see `prompt_digest`
    prompt_tokens: int
    opening_length: int  # the length of the text that the reply continues
    dropped: int  # messages trimmed from the prompt
    started: float
    reply: bool = True  # False if the turn only scores its prompt
    # The reply's length in tokens at its last recovery; a clean stop clears it. If the next recovery finds the same
    # length, the server died again before the turn made progress, so the turn may be the cause.
    recovered_at: int | None = None
    tried_alone: bool = False  # it has been retried in a batch by itself
    cancelled: bool = False  # it was cancelled, but its server stopped before storing the end

    def for_next_step(self, reply: Message, job: Job | None) -> Self:
        """For the reply that follows a round of tool calls. Without a job, it can only be ended."""
        fresh = replace(self, opening_length=len(text_of(reply)), recovered_at=None, tried_alone=False)
        if not job:
            return replace(fresh, prompt="", prompt_tokens=0)
        prompt, options = job.prompt, job.options.given()
        return replace(
            fresh,
            options=options,
            prompt=prompt_digest(prompt),
            prompt_tokens=len(prompt.tokens),
            dropped=prompt.dropped,
        )

    @classmethod
    def load(cls, stored: dict[str, Any]) -> Self:
        return cls(**{field.name: stored[field.name] for field in fields(cls) if field.name in stored})


def can_resume(stored: dict[str, Any]) -> bool:
    """False for the record of a newer server that has a field, an option or a value that this one lacks."""
    try:
        Options.parse(TurnRecord(**stored).options)
    except (TypeError, Refusal):
        return False
    return True
