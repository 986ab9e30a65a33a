"""Validates an exported session, which is untrusted: the answer of `GET /v1/sessions/{id}`, or the chat page's file."""

import time
from collections.abc import Container
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, TypeAdapter, model_validator

from warmchat.api.native.history_routes import LONGEST_SUMMARY
from warmchat.assistants.binding import assistant_of
from warmchat.protocol.codecs import JSON, TooWide, cleaned
from warmchat.protocol.errors import Refusal
from warmchat.protocol.frames import Id, SentMessage
from warmchat.protocol.messages import ROOT, Message, has_files
from warmchat.protocol.metadata import Metadata
from warmchat.protocol.model import Model, fault
from warmchat.protocol.options import HELD, JsonObject, Options
from warmchat.sessions.placement import check_system_message, title_of
from warmchat.sessions.sizes import size_of
from warmchat.settings import Settings
from warmchat.store.interface import Meta, SessionKey
from warmchat.store.whole_session import WholeSession, ended

VERSION = 1
EXTRA_NESTING = 2  # a message's options lie this much deeper in an export than in the frame that set them
BYTES_PER_VALUE = 10  # fewer than any real session has
LATEST_TIME = 2**33
# A stored response belongs to the session that its id names, so it is left out, as it is of a fork.
LEFT_OUT = ("response", "partial_calls")

Count = Annotated[int, Field(ge=0, lt=2**53)]
JSON_OBJECT: TypeAdapter[dict[str, Any]] = TypeAdapter(JsonObject)


def _only_held(options: Options) -> Options:
    if others := options.given().keys() - set(HELD):
        raise fault("invalid", min(others), f"a message holds only {', '.join(HELD)}")
    return options


class _ServerFields(Model):
    """The limits on a message's fields that a client never sends. The type `Message` checks the others."""

    id: Id
    parent: Id
    turn: Id = "imported"
    options: Annotated[Options, AfterValidator(_only_held)] | None = None
    summary: Annotated[str, Field(max_length=LONGEST_SUMMARY)] | None = None
    usage: dict[str, Count] | None = None

    ignored = frozenset(Message.__annotations__)


def _is_kept(name: str, value: Any) -> bool:
    """A flag such as `erased` counts if it is there at all, so a false one is left out."""
    is_empty = value is False or value == "" or (value is None and name != "reason")
    return not (is_empty or name in SentMessage.model_fields or name in LEFT_OUT)


def _normalised(given: Any) -> dict[str, Any]:
    sent, fields = SentMessage.model_validate(given), _ServerFields.model_validate(given)
    if has_files(sent.content):
        raise fault("invalid", "content", "an export has a file's text, and not the file")
    if fields.summary and sent.role != "assistant":
        raise fault("invalid", "summary", "only an assistant's message can have one")
    if given.get("reason", "") is None and sent.role != "assistant":
        raise fault("invalid", "reason", "only an assistant's message can be running")
    if given.get("erased") and (sent.content or sent.reasoning):
        raise fault("invalid", "erased", "an erased message has no content or reasoning")
    others = {name: value for name, value in given.items() if _is_kept(name, value)}
    return others | sent.body() | {"turn": fields.turn} | ({"options": fields.options.held()} if fields.options else {})


def _encodable(message: Message) -> Message:
    """An integer beyond 64 bits would break every MessagePack snapshot of the session."""
    JSON_OBJECT.validate_python(message | {"content": ""})
    return message


_Message = Annotated[Message, BeforeValidator(_normalised), AfterValidator(_encodable)]


class _Export(Model):
    model_config = ConfigDict(extra="forbid")  # for the typed dicts in a message

    format: Literal["warmchat.chat"] | None = None
    title: Annotated[str, Field(max_length=200)] = ""
    metadata: Metadata = Field(default_factory=dict)
    model: Annotated[str, Field(max_length=512)] | None = None
    created: Annotated[float, Field(ge=0, le=LATEST_TIME)] = Field(default_factory=time.time)
    usage: Annotated[dict[Id, Count], Field(max_length=16)] = Field(default_factory=dict)
    head: Id | None = None
    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True)]

    ignored = frozenset({"version", "id", "updated", "damaged"})

    @model_validator(mode="after")
    def _is_a_tree(self) -> Self:
        seen = {ROOT}
        for index, message in enumerate(self.messages):
            if message["parent"] not in seen:
                raise fault("invalid", f"messages.{index}.parent", f"expected {ROOT!r}, or an earlier message's id")
            if message["id"] in seen:
                raise fault("invalid", f"messages.{index}.id", "this id is taken")
            seen.add(message["id"])
        if self.head and self.head not in seen - {ROOT}:
            raise fault("invalid", "head", "expected the id of one of the messages")
        return self


def _parse(body: bytearray, settings: Settings) -> _Export:
    try:
        text = body.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Refusal("bad_frame", "the body is not UTF-8") from None
    max_values = max(settings.max_frame_values, settings.max_session // BYTES_PER_VALUE)
    try:
        document = JSON.decode(text, max_values)
    except TooWide:
        raise Refusal("invalid", f"the body holds more than {max_values} values (--max-session)") from None
    if document.get("version", VERSION) != VERSION:
        reason = f"this version of warmchat reads exports of format {VERSION}, and got {document['version']!a:.32}"
        raise Refusal("unsupported", f"version: {reason}", field="version")
    return _Export.parse(cleaned(document, settings.max_nesting + EXTRA_NESTING, text))


def _replace_missing_models(messages: list[Message], allowed: Container[str]) -> list[str]:
    """Let a branch go on with the default model if its own is not offered here, and return the names of those."""
    missing: set[str] = set()
    lacks_model = {ROOT: False}
    for message in messages:
        options = message.get("options", {})
        name = options.get("model")
        lacks = lacks_model[message["parent"]] if name is None else bool(name) and name not in allowed
        lacks_model[message["id"]] = lacks
        if lacks:
            options.pop("soft_prompt", None)  # it means nothing to another model
        if lacks and name:
            missing.add(name)
            options["model"] = ""
    return sorted(missing)


def read_export(
    body: bytearray, key: SessionKey, settings: Settings, allowed_models: Container[str]
) -> tuple[WholeSession, list[str]]:
    """The session, and the models that it held and this server does not offer. Raises `Refusal`."""
    export = _parse(body, settings)
    messages = list(map(ended, export.messages))
    assistant = assistant_of(messages[0])
    for index, message in enumerate(messages):
        check_system_message(message, index, settings, assistant)
    missing_models = _replace_missing_models(messages, allowed_models)
    if (size := size_of(messages)) > settings.max_session:
        reason = f"the session would hold {size} bytes, and the limit is {settings.max_session} (--max-session)"
        raise Refusal("invalid", f"messages: {reason}", field="messages")
    head = export.head or messages[-1]["id"]
    meta = Meta(
        export.model or settings.model, export.created, time.time(), head, size, export.usage, assistant=assistant
    )
    return WholeSession(key, export.title or title_of(messages), meta, export.metadata, {}, messages), missing_models
