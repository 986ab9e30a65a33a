"""The client's copy of one conversation, kept in sync with the server."""

import asyncio
import inspect
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any

from warmchat.client.errors import ChatError
from warmchat.client.link import Link
from warmchat.client.logits import LogitsReader
from warmchat.client.model_load import ModelLoad
from warmchat.client.outgoing import Objects, encode, input_content, input_fields
from warmchat.client.pending import Pending, check_reader, scores_prompt
from warmchat.client.reply import Reply
from warmchat.client.tool_steps import ToolListener, ToolStep, ToolSteps
from warmchat.client.turn_messages import earlier_reasoning, last_of_turn
from warmchat.protocol.codecs import Codec, Frame
from warmchat.protocol.events import ModelChoice
from warmchat.protocol.messages import Message, is_running
from warmchat.protocol.transcript import Transcript

EDIT_KEEPS = ("role", "tool_call_id", "ephemeral", "inline", "metadata")
RESEND_SECONDS = 0.5
PREPARE_SECONDS = 0.1


class Chat:
    """An open session. Create one with `connect`."""

    def __init__(
        self,
        session: str,
        link: Link,
        codec: Codec,
        retry_for: float,
        on_status: Callable[[Frame], None] | None,
        on_tool: ToolListener | None,
    ) -> None:
        self.session = session
        self.model = ""
        self.limits: dict[str, int] = {}
        self.images = False  # whether the model accepts images
        self.soft_prompts: list[str] = []
        self.models: list[ModelChoice] = []
        self.model_patterns: list[str] = []
        self.assistants: list[str] = []  # the names that this caller may choose
        self._link, self._codec, self._retry_for, self._on_status = link, codec, retry_for, on_status
        self._on_tool, self._tools = on_tool, ToolSteps(self.confirm)
        self._transcript = Transcript()
        self._pending: dict[str, Pending] = {}
        self._withdrawn: set[str] = set()  # turns given up unanswered, which may yet start from a dropped socket
        self._typed: str | bytes | None = None  # the latest encoded `prepare` frame; `send` clears it
        self._preparing = False
        self._load: ModelLoad | None = None
        self._ready = asyncio.Event()
        self._failure: BaseException | None = None
        self._errands: set[asyncio.Task[None]] = set()

    @property
    def head(self) -> str:
        return self._transcript.head

    @property
    def messages(self) -> Mapping[str, Message]:
        """The messages of all branches, by id."""
        return self._transcript.messages

    @property
    def tools(self) -> list[ToolStep]:
        """The latest status of each call that the server has made in the running turn."""
        return list(self._tools.latest.values())

    def history(self) -> list[Message]:
        """The messages from the root to the head."""
        return self._transcript.path(self.head)

    def model_at(self, message: str | None = None) -> str:
        """The model that a turn under this message gets unless it names another. By default, under the head."""
        return self._held("model", message) or self.model

    def assistant_at(self, message: str | None = None) -> str | None:
        """The assistant that the messages down to this one have chosen, if any. By default, down to the head."""
        return self._held("assistant", message) or None

    async def load(self, model: str) -> None:
        """Have the server load a model ahead of a turn. Raises `ChatError` if it cannot, or if another is asked for."""
        self._raise_if_failed()
        if self._load:
            self._load.fail(ChatError("cancelled", "another model was asked for"))
        load = self._load = ModelLoad(model or self.model)
        self._typed = None
        try:
            await self._link.send(self._encode(load.frame))
            await load.ended.wait()
        finally:
            load.ended.set()
        if load.failure:
            raise load.failure

    async def send(
        self,
        content: str | Objects | None = None,
        *,
        messages: Objects | None = None,
        parent: str | None = None,
        options: Mapping[str, Any] | None = None,
        reply: bool = True,
        interrupt: bool = False,
        abort: asyncio.Event | None = None,
        on_logits: LogitsReader | None = None,
    ) -> Reply:
        """Start a turn. Returns once the server has accepted it, and raises `ChatError` if the server refuses it.

        Setting `abort` stops the reply, which keeps its text. `on_logits` is called with each token's logits. No
        further frames are read until it returns, so a slow callback applies back-pressure to the server, and a
        callback that awaits this chat would deadlock.
        """
        self._raise_if_failed()
        check_reader(options or {}, on_logits)
        turn = secrets.token_urlsafe(12)
        # Always name the parent, so that a delayed resend is not added under a head that has since moved.
        frame = {"type": "send", "turn": turn, **input_fields(content, messages, parent or self.head, options)}
        data = self._encode(frame | {"reply": reply, "interrupt": interrupt})
        self._typed = None
        pending = Pending(data, self._new_reply(turn), on_logits, scores_prompt(options or {}))
        pending.abort, self._pending[turn] = abort, pending
        try:
            await self._link.send(data)
            await pending.answered.wait()
        except asyncio.CancelledError:
            self._run_errand(self._cancel(turn))
            raise
        if not pending.accepted:
            await pending.reply.result()
        self._watch_abort(pending)
        return pending.reply

    async def edit(
        self, message: str, content: str | Objects, *, options: Mapping[str, Any] | None = None, **keywords: Any
    ) -> Reply:
        """Send a new version of a message, with the held options and the flags that it has. Takes `send`'s keywords."""
        if message not in self.messages:
            raise ChatError("invalid", f"this session has no message {message!r}", field="message")
        old: Mapping[str, Any] = self.messages[message]
        new = {name: old[name] for name in EDIT_KEEPS if name in old} | {"content": input_content(content)}
        held = old.get("options", {}) | dict(options or {})
        return await self.send(messages=[new], parent=old["parent"], options=held, **keywords)

    def prepare(
        self,
        content: str | Objects | None = None,
        *,
        messages: Objects | None = None,
        parent: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """Send unfinished input for the server to prefill (read-ahead). It is safe to call on every keystroke."""
        with suppress(ChatError):  # `send` raises the same error if this input is sent
            self._typed = self._encode({"type": "prepare", **input_fields(content, messages, parent, options)})
            if not self._preparing and not self._failure:
                self._preparing = True
                self._run_errand(self._send_typed())

    def running(self) -> Reply | None:
        """The reply that is being generated, even if another client asked for it."""
        message = self._transcript.running
        if not (turn := message["turn"] if message else self._tools.turn):
            return None
        if turn not in self._pending:
            self._pending[turn] = Pending("", self._new_reply(turn))
            self._accept(turn, self.head)
            for step in self.tools:
                self._pending[turn].reply._add_step(step)
        return self._pending[turn].reply

    async def confirm(self, call: str, allow: bool) -> None:
        """Answer a call that has the status `confirm`. Does nothing if the call is no longer waiting."""
        self._raise_if_failed()
        if not isinstance(allow, bool):  # a text such as "no" must not pass for a yes
            raise ChatError("invalid", f"allow: expected True or False, got {allow!r}", field="allow")
        if frame := self._tools.answer(call, allow):
            await self._link.send(self._encode(frame))

    def _held(self, option: str, message: str | None) -> str:
        named = (each.get("options", {}).get(option) for each in self._transcript.backwards(message or self.head))
        return next((name for name in named if name is not None), "")

    def _new_reply(self, turn: str) -> Reply:
        return Reply(turn, lambda: self._cancel(turn), lambda: self._answer_now(turn), self._replace_reply)

    async def _replace_reply(self, old: Message, text: str) -> Message:
        """Move the head from this reply to a sibling with another text."""
        if old["role"] != "assistant" or old["id"] != self.head:
            raise ChatError("invalid", "only a reply that is the chat's last message can be interrupted")
        new = [{"role": "assistant", "content": text}]
        stored = await self.send(messages=new, parent=old["parent"], options=old.get("options"), reply=False)
        return await stored.result()

    def _encode(self, frame: Frame) -> str | bytes:
        return encode(frame, self._codec, self.limits["frame_bytes"])

    def _watch_abort(self, pending: Pending) -> None:
        if pending.abort:
            self._run_errand(pending.reply._cancel_on(pending.abort))
            pending.abort = None

    async def _send_typed(self) -> None:
        sent = None
        while self._typed not in (sent, None):
            await self._link.send(sent := self._typed or "")
            await asyncio.sleep(PREPARE_SECONDS)
        self._preparing = False

    async def _cancel(self, turn: str) -> None:
        if pending := self._pending.get(turn):
            pending.cancelled = True
            await self._link.send(self._codec.encode({"type": "cancel", "turn": turn}))

    async def _answer_now(self, turn: str) -> None:
        if pending := self._pending.get(turn):
            pending.must_answer = True
            await self._link.send(self._codec.encode({"type": "answer", "turn": turn}))

    async def _resend(self, turn: str, delay: float = 0) -> None:
        await asyncio.sleep(delay)
        if pending := self._pending.get(turn):
            if pending.cancelled:
                await self._cancel(turn)
            if pending.cancelled and not pending.accepted:
                self._withdrawn.add(turn)
                self._fail(turn, ChatError("cancelled", "the turn was cancelled before the server had accepted it"))
            elif pending.message_id is None and not pending.watched:
                await self._link.send(pending.data)
            if pending.must_answer:
                await self._answer_now(turn)

    async def _resend_answers(self, delay: float = 0) -> None:
        await asyncio.sleep(delay)
        for frame in list(self._tools.answers.values()):
            await self._link.send(self._encode(frame))

    def _run_errand(self, errand: Any) -> None:
        task = asyncio.create_task(errand)
        self._errands.add(task)
        task.add_done_callback(self._errands.discard)

    async def _read(self) -> None:
        try:
            async with aclosing(self._link.frames()) as frames:
                async for frame in frames:
                    if frame["type"] == "logits":
                        await self._on_logits(frame)
                    else:
                        self._handle(frame)
        except Exception as error:
            self._failure = error
        finally:
            self._failure = self._failure or ChatError("closed", "the chat was closed")
            self._ready.set()
            failure = (
                self._failure if isinstance(self._failure, ChatError) else ChatError("closed", repr(self._failure))
            )
            for turn in list(self._pending):
                self._fail(turn, failure)
            if self._load:
                self._load.fail(failure)
            for errand in self._errands:
                errand.cancel()

    def _handle(self, frame: Frame) -> None:
        kind, turn = frame["type"], frame.get("turn", "")
        if self._load:
            self._load.note(frame)
        if kind == "status" and turn in self._pending:  # it may be waiting for its model
            self._watch_abort(self._pending[turn])
        if kind == "error" and frame["code"] == "store_unavailable" and self._tools.answers:
            self._run_errand(self._resend_answers(RESEND_SECONDS))
        if kind == "ready":
            self._on_ready(frame)
        elif kind == "models":
            self.models = frame["models"]
        elif kind == "error" and turn in self._pending:
            self._on_error(turn, frame)
        elif kind == "status" and self._on_status:
            self._on_status(frame)
        elif kind == "tool":
            self._on_tool_event(frame)
        elif kind in ("turn.started", "delta", "turn.step", "turn.done"):
            self._on_event(kind, turn, frame)
        if self._withdrawn and (running := self._transcript.running) and running["turn"] in self._withdrawn:
            self._withdrawn.remove(running["turn"])
            self._run_errand(self._link.send(self._codec.encode({"type": "cancel", "turn": running["turn"]})))

    def _on_event(self, kind: str, turn: str, event: Frame) -> None:
        self._transcript.apply(event)
        if kind == "turn.step":
            self._tools.follow(turn)
        elif kind == "turn.done" and turn == self._tools.turn:
            self._tools.follow(None)
        if turn in self._pending:
            self._pending[turn].note(event)
            if kind == "turn.done" or self._transcript.running:
                self._accept(turn, self.head)

    def _on_tool_event(self, event: Frame) -> None:
        if step := self._tools.note(event):
            if pending := self._pending.get(step.turn):
                pending.reply._add_step(step)
            if self._on_tool:
                self._run_errand(self._report_step(self._on_tool, step))

    async def _report_step(self, listener: ToolListener, step: ToolStep) -> None:
        try:
            if inspect.isawaitable(listening := listener(step)):
                await listening
        except Exception as error:
            if step.turn not in self._pending:
                raise  # no `Reply` can raise it, so asyncio logs it
            await self._cancel(step.turn)  # or the turn might wait for an answer that never comes
            self._fail(step.turn, error)

    async def _on_logits(self, frame: Frame) -> None:
        if pending := self._pending.get(turn := frame["turn"]):
            try:
                await pending.hand_over(frame)
            except Exception as error:  # an error in the app's callback fails this turn, but not the chat
                await self._cancel(turn)
                self._fail(turn, error)

    def _on_ready(self, frame: Frame) -> None:
        self.model, self.limits = frame["model"], frame["limits"]
        self.images, self.soft_prompts = frame["images"], frame["soft_prompts"]
        self.models, self.model_patterns = frame["models"], frame["model_patterns"]
        self.assistants = frame.get("assistants", [])
        for pending in self._pending.values():
            pending.reconnected(frame["resumed"])
        if not frame["resumed"]:
            self._transcript = Transcript(frame["messages"], frame["head"])
            self._tools.follow(self.messages[self.head]["turn"] if "tools" in frame else None)
            for turn, pending in list(self._pending.items()):
                if pending.message_id:
                    self._accept(turn, pending.message_id)
            for event in frame.get("tools", ()):
                self._on_tool_event(event)
        for turn in self._pending:
            self._run_errand(self._resend(turn))
        if self._tools.answers:
            self._run_errand(self._resend_answers())
        if self._load and not self._load.ended.is_set():
            self._run_errand(self._link.send(self._encode(self._load.frame)))
        if self._typed:
            self._run_errand(self._link.send(self._typed))
        self._ready.set()

    def _on_error(self, turn: str, frame: Frame) -> None:
        pending = self._pending[turn]
        if frame["code"] == "duplicate_turn":
            if not pending.watched:  # a watched turn is updated by its own events, which are still coming
                self._accept(turn, frame["message_id"])
        elif frame["code"] == "store_unavailable" and time.monotonic() - pending.sent < self._retry_for:
            self._run_errand(self._resend(turn, RESEND_SECONDS))
        elif pending.message_id is None:
            self._fail(turn, ChatError(frame["code"], frame["message"], field=frame.get("field")))

    def _accept(self, turn: str, message_id: str) -> None:
        """Mark the turn as accepted, and update its `Reply` from its newest message at or below `message_id`."""
        if message_id not in self.messages:
            self._fail(turn, ChatError("lost", "the server no longer has this turn"))
            return
        pending = self._pending[turn]
        pending.message_id = message_id
        pending.accept()
        message = last_of_turn(self._transcript, turn, message_id)
        is_between_steps = turn == self._tools.turn and not is_running(message)
        if not is_between_steps and pending.reply._update(message, earlier_reasoning(self._transcript, message)):
            del self._pending[turn]

    def _fail(self, turn: str, error: Exception) -> None:
        if pending := self._pending.pop(turn, None):
            pending.reply._finish(error)
            pending.answered.set()

    def _raise_if_failed(self) -> None:
        if self._failure:
            raise self._failure
