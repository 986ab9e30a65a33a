"""The frames that a client sends."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, model_validator

from warmchat.protocol.codecs import Frame
from warmchat.protocol.content import Content
from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import ImageUrl, has_files, images_in
from warmchat.protocol.metadata import Metadata
from warmchat.protocol.model import LONGEST_ECHO, Model, fault, suggestion
from warmchat.protocol.options import Options
from warmchat.protocol.tools import ToolCall

ID_RULE = "1 to 128 characters of A-Z, a-z, 0-9, _ and -"


def is_id(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(r"[A-Za-z0-9_-]{1,128}", value) is not None


def _checked_id(value: str) -> str:
    if not is_id(value):
        raise fault("invalid", "", f"expected {ID_RULE}")
    return value


Id = Annotated[str, AfterValidator(_checked_id)]
Role = Annotated[
    Literal["system", "user", "assistant", "tool"],
    BeforeValidator(lambda role: "system" if role == "developer" else role),
]


FIELD_ROLES = {"reasoning": "assistant", "tool_calls": "assistant", "tool_call_id": "tool", "inline": "system"}


class SentMessage(Model):
    role: Role
    content: Content = None
    reasoning: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    ephemeral: bool | None = None
    inline: bool | None = None
    metadata: Metadata | None = None

    ignored = frozenset(
        {"id", "parent", "turn", "reason", "usage", "timing", "error", "dropped", "options", "response"}
        | {"partial_calls", "model", "window", "summary", "erased", "detached", "context_full", "hidden", "steps"}
    )

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        for name, role in FIELD_ROLES.items():
            if getattr(self, name) and self.role != role:
                raise fault("invalid", name, f"only a message with the role {role!r} has it")
        if self.content is None and not (self.tool_calls or self.reasoning):
            raise fault("invalid", "content", "Field required")
        if self.role in ("system", "assistant") and images_in(self.content or ""):
            raise fault("invalid", "content", "only a message with the role 'user' or 'tool' has images")
        if self.role in ("system", "assistant") and has_files(self.content):
            raise fault("invalid", "content", "only a message with the role 'user' or 'tool' has files")
        return self

    def body(self) -> dict[str, Any]:
        """The fields to store. Two messages are duplicates if their bodies are equal."""
        return {"role": self.role, "content": ""} | {name: value for name, value in self.given().items() if value}


class Hello(Model):
    token: str | None = None
    cursor: str | None = None


class Input(Model):
    """Messages to add to a conversation."""

    content: Content = None
    messages: Annotated[list[SentMessage], Field(fail_fast=True)] | None = None
    parent: Id | None = None
    options: Options = Field(default_factory=Options)

    _is_restricted: bool = PrivateAttr(default=False)

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if self.content is not None and self.messages is not None:
            raise fault("invalid", "messages", "give either content or messages, not both")
        return self

    @property
    def is_restricted(self) -> bool:
        """Whether it comes from a client that is bound to an assistant."""
        return self._is_restricted

    def restricted(self) -> Self:
        copy = self.model_copy()
        copy._is_restricted = True
        return copy

    @property
    def is_empty(self) -> bool:
        return not (self.content or self.messages)

    def contents(self) -> dict[str, Any]:
        """Each message's content, by its field's path."""
        contents = {f"messages.{index}.content": each.content for index, each in enumerate(self.messages or ())}
        return contents if self.content is None else {"content": self.content}

    def images(self) -> Iterator[tuple[str, ImageUrl]]:
        """Yield each image with its field path, such as `messages.0.content.1`, for use in errors."""
        for field, content in self.contents().items():
            for index, part in enumerate(content if isinstance(content, list) else ()):
                yield from ((f"{field}.{index}", image) for image in images_in([part]))

    def bodies(self) -> list[dict[str, Any]]:
        sent = self.messages or [] if self.content is None else [SentMessage(role="user", content=self.content)]
        return [message.body() for message in sent]


class Send(Input):
    turn: Id
    reply: bool = True
    interrupt: bool = False

    @model_validator(mode="after")
    def _adds_something(self) -> Self:
        if not (self.reply or self.messages or self.options.scores_prompt) and self.content is None:
            raise fault("invalid", "messages", "with reply: false there must be a message to add")
        return self


class Prepare(Input):
    pass


class Check(Input):
    """Asks whether this input would be accepted, and how long its prompt is."""

    turn: Id

    def as_send(self) -> Send:
        send = Send.model_construct(**dict(self))
        return send.restricted() if self.is_restricted else send


class Cancel(Model):
    turn: Id


class Answer(Model):
    """Asks a turn to stop reasoning, and answer."""

    turn: Id


class Confirm(Model):
    """The user's answer to a tool call that waits for one."""

    turn: Id
    call: Annotated[str, Field(max_length=128)]
    allow: bool


class Ping(Model):
    pass


ClientFrame = Hello | Send | Prepare | Check | Cancel | Answer | Confirm | Ping
TYPES: dict[str, type[ClientFrame]] = {
    "hello": Hello,
    "send": Send,
    "prepare": Prepare,
    "check": Check,
    "cancel": Cancel,
    "answer": Answer,
    "confirm": Confirm,
    "ping": Ping,
}


def parse_frame(frame: Frame) -> ClientFrame:
    fields = dict(frame)
    kind = fields.pop("type", None)
    if not isinstance(kind, str):
        raise Refusal("bad_frame", f"type: expected one of {', '.join(TYPES)}", field="type")
    if kind not in TYPES:
        raise Refusal("bad_frame", f"type: unknown type {kind[:LONGEST_ECHO]!r}{suggestion(kind, TYPES)}", field="type")
    return TYPES[kind].parse(fields)
