"""Messages as the server stores and sends them."""

from collections.abc import Iterable, Mapping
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


class PromptScore(TypedDict):
    id: int
    text: str
    logprob: float | None  # None for the prompt's first token
    top: list[Alternative]


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class ImageUrl(TypedDict):
    url: str
    detail: NotRequired[Literal["low"]]


class ImagePart(TypedDict):
    type: Literal["image_url"]
    image_url: ImageUrl


class File(TypedDict):
    file_data: str  # a data URL, or bare base64
    filename: NotRequired[str]


class FilePart(TypedDict):
    """Only a client sends one. The server stores its text in its place."""

    type: Literal["file"]
    file: File


class CalledFunction(TypedDict):
    name: str
    arguments: str


class Call(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction


class CallPiece(TypedDict):
    """More of a call's arguments. The pieces with one id join up to those of the call with that id, if it is made."""

    id: str
    name: str
    arguments: str


class Window(TypedDict):
    """What a reply's prompt held of its path, if not all of it."""

    context: int  # later replies with the same context leave out at least as much
    first: str  # the first message that was kept, beside the system prompt
    summary: NotRequired[str]  # the message whose summary stood for earlier ones
    cleared: NotRequired[int]  # tool results that gave way to a placeholder
    cleared_until: NotRequired[str]  # the last of them


class Message(TypedDict):
    id: str
    parent: str
    turn: str
    role: Literal["system", "user", "assistant", "tool"]
    content: str | list[TextPart | ImagePart]
    reasoning: NotRequired[str]
    tool_calls: NotRequired[list[Call]]
    tool_call_id: NotRequired[str]
    ephemeral: NotRequired[bool]
    inline: NotRequired[bool]
    metadata: NotRequired[dict[str, Any]]
    erased: NotRequired[bool]
    hidden: NotRequired[bool]  # a tool's result that no search finds, and that a bound client gets as empty
    summary: NotRequired[str]  # of the path up to the end of this message's exchange
    options: NotRequired[dict[str, Any]]  # the persistent options that apply from this message on
    response: NotRequired[dict[str, Any]]  # the response object, on a reply made through /v1/responses
    # The remaining fields appear only on generated replies.
    model: NotRequired[str]
    reason: NotRequired[Literal["stop", "length", "cancelled", "tool_calls", "error"] | None]
    usage: NotRequired[Usage]
    timing: NotRequired[Timing]
    error: NotRequired[str]
    detached: NotRequired[bool]  # it was cancelled because no socket was attached for too long
    context_full: NotRequired[bool]  # it ended with `length` because it filled the model's context
    dropped: NotRequired[int]
    steps: NotRequired[list[int]]  # where the text that was written before each round of tool calls ends
    window: NotRequired[Window]
    partial_calls: NotRequired[list[CallPiece]]  # while it is running: each call's pieces so far, joined


STEP_SEPARATOR = "\n\n"  # after the text of a step, in the reply that ends its turn


def text_of(message: Mapping[str, Any]) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def images_in(content: str | list[TextPart | ImagePart]) -> list[ImageUrl]:
    parts = [] if isinstance(content, str) else content
    return [part["image_url"] for part in parts if part["type"] == "image_url"]


def has_files(content: Any) -> bool:
    return isinstance(content, list) and any(part["type"] == "file" for part in content)


def joined_pieces(pieces: Iterable[CallPiece]) -> list[CallPiece]:
    """One for each call."""
    joined: dict[str, CallPiece] = {}
    for piece in pieces:
        earlier = joined[piece["id"]]["arguments"] if piece["id"] in joined else ""
        joined[piece["id"]] = {**piece, "arguments": earlier + piece["arguments"]}
    return list(joined.values())


def is_running(message: Message) -> bool:
    return message.get("reason", "") is None
