"""The types of every frame and HTTP body that the server sends on the native API.

The tests validate the server's output against them, and the web client's TypeScript types are generated from them.
"""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from warmchat.protocol.errors import Code
from warmchat.protocol.messages import CallPiece, Message, PromptScore, TokenScore
from warmchat.protocol.options import Options


class Limits(TypedDict):
    context: int
    frame_bytes: int
    file_bytes: int
    session_bytes: int
    frames_per_second: int
    turns: int


class ModelChoice(TypedDict):
    name: str
    context: int | None  # None until its config has been downloaded
    images: bool
    loaded: bool
    downloaded: bool


class ToolStatus(TypedDict):
    turn: str
    call: str
    name: str
    arguments: str
    status: Literal["confirm", "running", "done", "failed", "declined"]


class Ready(TypedDict):
    type: Literal["ready"]
    session: str
    seq: int
    cursor: str
    resumed: bool
    model: str
    limits: Limits
    defaults: Options
    fixed_system: bool
    images: bool
    soft_prompts: list[str]
    models: list[ModelChoice]
    model_patterns: list[str]
    assistants: NotRequired[list[str]]  # that this caller may choose
    assistant: NotRequired[str]  # that its token is bound to
    client_options: NotRequired[list[str]]  # that it may then set
    tools: NotRequired[list[ToolStatus]]  # in a snapshot, of the calls that the running turn is making
    head: NotRequired[str]
    messages: NotRequired[list[Message]]


class _Logged(TypedDict):
    turn: str
    seq: int
    cursor: str


class TurnStarted(_Logged):
    type: Literal["turn.started"]
    amends: NotRequired[bool]  # it generates nothing, and only sends stored messages again
    messages: list[Message]


class Delta(_Logged):
    type: Literal["delta"]
    text: str
    reasoning: NotRequired[str]
    calls: NotRequired[list[CallPiece]]
    tokens: NotRequired[list[TokenScore]]


class TurnStep(_Logged):
    type: Literal["turn.step"]
    messages: list[Message]


class ToolEvent(ToolStatus):
    type: Literal["tool"]
    seq: int
    cursor: str


class TurnDone(_Logged):
    type: Literal["turn.done"]
    amends: NotRequired[bool]
    message: Message
    prompt_logprobs: NotRequired[list[PromptScore]]


class Logits(TypedDict):
    type: Literal["logits"]
    turn: str
    position: int
    id: int
    data: str | bytes


class Status(TypedDict):
    type: Literal["status"]
    state: Literal["loading", "queued", "reading"]
    model: NotRequired[str]
    stage: NotRequired[str]
    turn: NotRequired[str]
    done: NotRequired[int]
    total: NotRequired[int]


class Models(TypedDict):
    type: Literal["models"]
    models: list[ModelChoice]


class Checked(TypedDict):
    type: Literal["checked"]
    turn: str
    # These are left out if the model is not loaded.
    prompt_tokens: NotRequired[int]
    context: NotRequired[int]


class Heartbeat(TypedDict):
    type: Literal["heartbeat"]


class ErrorFrame(TypedDict):
    type: Literal["error"]
    code: Code
    message: str
    turn: NotRequired[str]
    field: NotRequired[str]
    message_id: NotRequired[str]
    model: NotRequired[str]
    prompt_tokens: NotRequired[int]
    context: NotRequired[int]
    retry_at: NotRequired[int]  # in seconds since 1970


ServerFrame = (
    Ready
    | TurnStarted
    | Delta
    | TurnStep
    | ToolEvent
    | TurnDone
    | Logits
    | Status
    | Models
    | Checked
    | Heartbeat
    | ErrorFrame
)


class SessionSummary(TypedDict):
    id: str
    title: str
    created: float
    updated: float
    metadata: NotRequired[dict[str, Any]]


class ListedSession(SessionSummary):
    # These come only from a search.
    snippet: NotRequired[str]
    message: NotRequired[str]  # the id of the snippet's message, unless it is the title


class SessionPage(TypedDict):
    sessions: list[ListedSession]
    next: str | None


class StoredSession(SessionSummary):
    model: str
    usage: dict[str, int]
    head: str
    messages: list[Message]
    damaged: NotRequired[list[str]]  # the parts that could not be read, and are left out


HttpBody = SessionPage | SessionSummary | StoredSession
