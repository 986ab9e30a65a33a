"""Works out where a `send` goes in the tree, without changing it."""

import itertools
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from warmchat.assistants.binding import check_restricted_message
from warmchat.documents.text import first_attribute, is_marked
from warmchat.protocol.errors import Refusal, bad_option
from warmchat.protocol.frames import Input, SentMessage
from warmchat.protocol.messages import ROOT, ImageUrl, Message, has_files, is_running, text_of
from warmchat.protocol.transcript import Transcript
from warmchat.serving.input_processor import MAX_INLINE_MESSAGES
from warmchat.sessions.inheritance import Inheritances
from warmchat.sessions.log import SessionLog
from warmchat.sessions.recent_path import recent_path
from warmchat.sessions.services import Services
from warmchat.sessions.sockets import FOREIGN
from warmchat.sessions.written_calls import call_digest
from warmchat.settings import Settings
from warmchat.workers import is_large

TITLE_LENGTH = 60


@dataclass(frozen=True, slots=True)
class Placement:
    added: list[Message]  # the sent messages that are new
    path: list[Message]  # to the reply, or with `reply: false` to the last message sent; see `recent_path`
    inherited: dict[str, Any]  # the held options
    images: list[tuple[str, ImageUrl]]  # see `Input.images`


def _new_message(parent: str, turn: str, body: dict[str, Any]) -> Message:
    return cast(Message, {"id": secrets.token_urlsafe(9), "parent": parent, "turn": turn, **body})


def _comparable(body: dict[str, Any]) -> dict[str, Any]:
    """Calls are compared as JSON, since a client may have parsed their arguments and written them again."""
    return body | {"tool_calls": [(call["id"], call_digest(call)) for call in body.get("tool_calls", ())]}


def _equal_child(transcript: Transcript, parent: str, body: dict[str, Any]) -> Message | None:
    """A finished child of `parent` that is identical to `body`. It is reused, so that no copy is stored."""
    wanted = _comparable(body)
    for child in reversed(transcript.children.get(parent, ())):
        message = transcript.messages[child]
        if message["content"] != body["content"]:
            continue
        fields = SentMessage.model_fields.keys() - ({"metadata"} - body.keys())  # which may have been added since
        sent_fields = {name: value for name, value in message.items() if name in fields}
        if _comparable(sent_fields) == wanted and not (is_running(message) or "erased" in message):
            return message
    return None


def check_system_message(message: Mapping[str, Any], index: int, settings: Settings, assistant: str | None) -> None:
    """Where the server sets the system prompt, a client's system message must be `inline`."""
    if message["role"] == "system" and "inline" not in message and settings.has_system_prompt(assistant):
        field = f"messages.{index}.role"
        raise Refusal("invalid", f"{field}: this server sets the system prompt itself", field=field)


def place(
    services: Services,
    transcript: Transcript,
    inheritances: Inheritances,
    send: Input,
    bodies: list[dict[str, Any]],
    turn: str,
    *,
    reply: bool,
) -> Placement:
    """`bodies` are the send's, with their files read."""
    settings, parent = services.settings, send.parent or transcript.head
    if parent != ROOT and parent not in transcript.messages:
        raise Refusal("unknown_parent", f"parent: this session has no message {parent!r}", field="parent")
    path, added = [] if parent == ROOT else [transcript.messages[parent]], []  # the path's end, to begin with
    above = path[0]["parent"] if path else ROOT
    held = inheritances.at(parent).options.get("assistant")
    assistant = held if send.options.assistant is None else send.options.assistant
    for index, body in enumerate(bodies):
        if send.is_restricted:
            check_restricted_message(body, index, transcript, parent)
        check_system_message(body, index, settings, assistant)
        message = _equal_child(transcript, parent, body)
        if message is None:
            added.append(message := _new_message(parent, turn, body))
        path.append(message)
        parent = message["id"]
    if not path:
        raise Refusal("invalid", "content: there is nothing to reply to", field="content")
    inherited = inheritances.at(above).after(path).held(settings.model, send.options.model)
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

    inheritance = inheritances.at(above).after(path)
    inherited = services.assistants.with_options(inheritance.held(settings.model))
    overflow = send.options.overflow or inherited.get("overflow") or settings.default_options.overflow
    facts = services.models.facts.get(inherited.get("model") or settings.model)
    backwards = itertools.chain(reversed(path), transcript.backwards(above))
    context = facts.context if facts and overflow != "error" else None
    recent = recent_path(backwards, context, uses_summaries=overflow == "compact")
    if inheritance.system and all(message["id"] != inheritance.system for message in recent):
        recent.insert(0, transcript.messages[inheritance.system])  # it precedes a reply, so it is stored
    return Placement(added, recent, inherited, list(send.images()))


async def place_for(
    services: Services, log: SessionLog, send: Input, turn: str = "", *, reply: bool = True
) -> Placement:
    """`place`, on a worker if it may take long. Meanwhile a transcript only gains and replaces messages."""
    if log.meta and (own := log.meta.assistant):
        if send.options.assistant not in (None, own):
            raise bad_option("invalid", "assistant", f"this chat was begun with {own!r}, and keeps it: start another")
        send = send.model_copy(update={"options": send.options.model_copy(update={"assistant": own})})
    elif log.meta and send.is_restricted:
        raise Refusal("forbidden", FOREIGN)
    bodies = await services.workers.run_if_large(log.key.owner, send, send.bodies)
    if any(has_files(body["content"]) for body in bodies):
        await services.documents.read_files(log.key.owner, list(zip(send.contents(), bodies, strict=True)))
    work = partial(place, services, log.transcript, log.inheritances, send, bodies, turn, reply=reply)
    is_quick = len(log.transcript.messages) <= MAX_INLINE_MESSAGES and not is_large([send, bodies])
    placement = work() if is_quick else await services.workers.run(log.key.owner, work)
    return replace(placement, inherited=await services.assistants.with_tools(placement.inherited, send.options))


def _with_documents_named(message: Message) -> str:
    content = message["content"]
    texts = [content] if isinstance(content, str) else [part["text"] for part in content if part["type"] == "text"]
    return "".join(f" {first_attribute(text)} " if text.startswith("<") and is_marked(text) else text for text in texts)


def title_of(messages: Iterable[Message]) -> str:
    """The start of the first user message that has text and is not ephemeral, on one line."""
    texts = (_with_documents_named(each) for each in messages if each["role"] == "user" and not each.get("ephemeral"))
    first = next(filter(None, texts), "")
    line = " ".join(first[: 8 * TITLE_LENGTH].split())
    if len(line) <= TITLE_LENGTH:
        return line
    word_end = line.rfind(" ", TITLE_LENGTH // 2, TITLE_LENGTH + 1)
    return line[:word_end] if word_end > 0 else line[:TITLE_LENGTH]
