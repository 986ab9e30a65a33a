"""Works out where a `send` goes in the tree, without changing it."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from warmchat.protocol.errors import Refusal, bad_option
from warmchat.protocol.frames import Input, SentMessage
from warmchat.protocol.messages import ROOT, ImageUrl, Message, is_running, text_of
from warmchat.protocol.transcript import Transcript
from warmchat.serving.input_processor import MAX_INLINE_MESSAGES
from warmchat.sessions.log import SessionLog
from warmchat.sessions.services import Services
from warmchat.settings import Settings
from warmchat.workers import is_large

TITLE_LENGTH = 60


@dataclass(frozen=True, slots=True)
class Placement:
    added: list[Message]  # the sent messages that are new
    path: list[Message]  # from the root to the reply, or with `reply: false` to the last message sent
    inherited: dict[str, Any]  # see `inherited_options`
    images: list[tuple[str, ImageUrl]]  # see `Input.images`


def _new_message(parent: str, turn: str, body: dict[str, Any]) -> Message:
    return cast(Message, {"id": secrets.token_urlsafe(9), "parent": parent, "turn": turn, **body})


def _equal_child(transcript: Transcript, parent: str, body: dict[str, Any]) -> Message | None:
    """A finished child of `parent` that is identical to `body`. It is reused, so that no copy is stored."""
    for child in reversed(transcript.children.get(parent, ())):
        message = transcript.messages[child]
        sent_fields = {name: value for name, value in message.items() if name in SentMessage.model_fields}
        if sent_fields == body and not is_running(message):
            return message
    return None


def place(transcript: Transcript, send: Input, turn: str = "", *, reply: bool = True, settings: Settings) -> Placement:
    parent = send.parent or transcript.head
    if parent != ROOT and parent not in transcript.messages:
        raise Refusal("unknown_parent", f"parent: this session has no message {parent!r}", field="parent")
    path, added = transcript.path(parent), []
    for index, body in enumerate(send.bodies()):
        if settings.system_prompt is not None and body["role"] == "system":
            field = f"messages.{index}.role"
            raise Refusal("invalid", f"{field}: this server sets the system prompt itself", field=field)
        message = _equal_child(transcript, parent, body)
        if message is None:
            added.append(message := _new_message(parent, turn, body))
        path.append(message)
        parent = message["id"]
    if not path:
        raise Refusal("invalid", "content: there is nothing to reply to", field="content")
    inherited = inherited_options(path, settings.model, send.options.model)
    changed = {name: value for name, value in send.options.held().items() if repr(inherited.get(name)) != repr(value)}
    if changed and added:
        added[0]["options"], changed = changed, {}
    if reply:
        body = {"role": "assistant", "content": "", "reason": None}
        if path[-1]["role"] == "assistant":
            continued = path.pop()
            parent, body["content"] = continued["parent"], text_of(continued)
            changed = continued.get("options", {}) | changed
        path.append(_new_message(parent, turn, body | ({"options": changed} if changed else {})))
    elif changed:
        raise bad_option("unsupported", min(changed), "there is no new message on which to store it")
    return Placement(added, path, inherited_options(path, settings.model), list(send.images()))


async def place_for(
    services: Services, log: SessionLog, send: Input, turn: str = "", *, reply: bool = True
) -> Placement:
    """`place`, on a worker if it may take long. Meanwhile a transcript only gains and replaces messages."""
    work = partial(place, log.transcript, send, turn, reply=reply, settings=services.settings)
    is_quick = len(log.transcript.messages) <= MAX_INLINE_MESSAGES and not is_large(send)
    return work() if is_quick else await services.workers.run(log.key.owner, work)


def inherited_options(path: Iterable[Message], default_model: str, model: str | None = None) -> dict[str, Any]:
    """The options that the messages of a path have set, such as tools. A later message overrides an earlier one.

    A soft prompt means nothing to another model, so the result has only that of `model`, or of the path's own.
    """
    held: dict[str, Any] = {}
    soft_prompts = {}
    for options in (message["options"] for message in path if "options" in message):
        held |= options
        if "soft_prompt" in held:
            soft_prompts[held.get("model") or default_model] = held.pop("soft_prompt")
    model = (held.get("model") if model is None else model) or default_model
    return held | ({"soft_prompt": soft_prompts[model]} if model in soft_prompts else {})


def title_of(path: list[Message]) -> str:
    """The start of the first user message, on one line."""
    first = next((text_of(message) for message in path if message["role"] == "user"), "")
    line = " ".join(first[: 8 * TITLE_LENGTH].split())
    if len(line) <= TITLE_LENGTH:
        return line
    word_end = line.rfind(" ", TITLE_LENGTH // 2, TITLE_LENGTH + 1)
    return line[:word_end] if word_end > 0 else line[:TITLE_LENGTH]
