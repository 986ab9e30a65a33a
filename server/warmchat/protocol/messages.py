"""Messages as the server stores and sends them."""

from collections.abc import Mapping
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

ROOT = "root"


class Usage(TypedDict):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    proposed_tokens: int
    accepted_tokens: int


class Timing(TypedDict):
    first_token_ms: float | None
    total_ms: float


class Alternative(TypedDict):
    id: int
    text: str
    logprob: float


class TokenScore(Alternative):
    top: list[Alternative]


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class Message(TypedDict):
    id: str
    parent: str
    turn: str
    role: Literal["system", "user", "assistant", "tool"]
    content: str | list[TextPart]
    reasoning: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]
    tool_call_id: NotRequired[str]
    ephemeral: NotRequired[bool]
    # Only on generated replies.
    reason: NotRequired[Literal["stop", "length", "cancelled", "error"] | None]
    usage: NotRequired[Usage]
    timing: NotRequired[Timing]
    error: NotRequired[str]
    dropped: NotRequired[int]


def text_of(message: Mapping[str, Any]) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def is_running(message: Message) -> bool:
    return message.get("reason", "") is None
