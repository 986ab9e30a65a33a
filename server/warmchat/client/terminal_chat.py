"""The course of `warmchat chat`: a conversation, or one question and its answer."""

import asyncio
import json
import sys
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

from warmchat.client.chat import Chat
from warmchat.client.connection import connect
from warmchat.client.errors import ChatError
from warmchat.client.terminal import Terminal, calls_in, ctrl_c_cancels
from warmchat.protocol.events import ModelChoice
from warmchat.protocol.messages import is_running

Result = TypeVar("Result")

COMMANDS = ("/model", "/assistant")


@dataclass(frozen=True)
class ChatFlags:
    url: str
    command: str  # that opens a session again, once --session is added; empty if it is not kept
    session: str | None = None
    token: str | None = field(default=None, repr=False)
    system: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    read_ahead: bool = True
    question: str | None = None


def parse_options(text: str) -> dict[str, Any]:
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise ChatError("invalid", '--options: expected a JSON object, such as {"temperature": 0}')
    return options


def _describe(choice: ModelChoice) -> str:
    facts = [f"{choice['context']:,} tokens"] if choice["context"] else []
    facts += ["images"] if choice["images"] else []
    facts += ["loaded"] if choice["loaded"] else [] if choice["downloaded"] else ["not downloaded"]
    return f"{choice['name']}  {', '.join(facts)}"


async def _unless_ctrl_c(work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
    with ctrl_c_cancels(task := asyncio.create_task(work)):
        await asyncio.wait([task])
    return task


class Conversation:
    def __init__(self, chat: Chat, terminal: Terminal, flags: ChatFlags) -> None:
        self._chat, self._terminal, self._flags = chat, terminal, flags
        self._options = dict(flags.options)
        self._preamble = [] if flags.system is None else [{"role": "system", "content": flags.system}]

    async def converse(self) -> None:
        chat, terminal = self._chat, self._terminal
        keys = "Ctrl-C stops a reply, Ctrl-D leaves, /model changes the model"
        keys += ", /assistant the assistant" if chat.assistants else ""
        terminal.write(f"{self._assistant or self._model}, session {chat.session}. {keys}.\n", "dim")
        for message in chat.history():
            if message["role"] != "system" and not is_running(message):
                terminal.recall(message)
        if running := chat.running():
            await terminal.stream(running)
        if self._flags.read_ahead:
            terminal.on_typing(self._prepare)

        draft = ""
        while (line := await terminal.read(draft)) is not None:
            draft, words = "", line.split(maxsplit=1)
            try:
                if words[:1] == ["/model"]:
                    await self._choose_model("".join(words[1:]).strip())
                elif words[:1] == ["/assistant"]:
                    self._choose_assistant("".join(words[1:]).strip())
                elif words:
                    await self._send(line)
            except ChatError as error:
                if error.code in ("closed", "unreachable") or not terminal.is_interactive:
                    raise
                terminal.write(f"{error}\n", "red")
                draft = line
        if self._flags.command:
            terminal.write(f"To come back: {self._flags.command} --session {chat.session}", "dim")

    async def answer(self, question: str) -> None:
        """Print only the reply, so that it can be piped on."""
        reply = await self._chat.send(messages=self._messages_for(question), options=self._options)
        try:
            is_mid_line = False
            async for piece in reply.with_tools():
                if piece[0] == "tool":
                    self._terminal.write("\n" if is_mid_line else "", end="")
                    is_mid_line = False
                    await self._terminal.show_step(reply, piece[1])
                elif piece[0] == "text":
                    self._terminal.write(piece[1], end="")
                    is_mid_line = not piece[1].endswith("\n")
        finally:
            await reply.cancel()  # after Ctrl-C
        message = await reply.result()
        self._terminal.write("\n".join(["", *calls_in(message)] if reply.text else calls_in(message)))
        if error := message.get("error"):
            raise ChatError("internal", f"the reply failed: {error}")

    @property
    def _model(self) -> str:
        return str(self._options.get("model", self._chat.model_at()) or self._chat.model)

    @property
    def _assistant(self) -> str:
        return str(self._options.get("assistant", self._chat.assistant_at()) or "")

    def _messages_for(self, text: str) -> list[dict[str, str]]:
        return [*self._preamble, {"role": "user", "content": text.rstrip("\r\n")}]

    def _prepare(self, text: str) -> None:
        is_message = text and not any(command.startswith(text[: len(command)]) for command in COMMANDS)
        self._chat.prepare(messages=self._messages_for(text) if is_message else None, options=self._options)

    async def _send(self, line: str) -> None:
        sending = await _unless_ctrl_c(self._chat.send(messages=self._messages_for(line), options=self._options))
        if not sending.cancelled():
            await self._terminal.stream(sending.result())
            self._preamble = []

    async def _choose_model(self, wanted: str) -> None:
        """`wanted` is a name, a number in the list, or empty for the list."""
        chat, terminal = self._chat, self._terminal
        numbered = {str(number): choice for number, choice in enumerate(chat.models, 1)}
        if not wanted:
            for number, choice in numbered.items():
                terminal.write(f"{'*' if choice['name'] == self._model else ' '} {number}. {_describe(choice)}")
            others = f", or a name that matches {' or '.join(chat.model_patterns)}" if chat.model_patterns else ""
            terminal.write(f"Type /model and a number{others}.\n", "dim")
            return
        name = numbered[wanted]["name"] if wanted in numbered else wanted
        if not (loading := await _unless_ctrl_c(chat.load(name))).cancelled():
            loading.result()
            self._options["model"] = name
        terminal.write(f"The model is {self._model}.\n", "dim")

    def _choose_assistant(self, wanted: str) -> None:
        """`wanted` is a name, a number in the list, or empty for the list."""
        names, terminal = self._chat.assistants, self._terminal
        numbered = {str(number): name for number, name in enumerate(names, 1)}
        if not names:
            terminal.write("This server offers you no assistants.\n", "dim")
        elif not wanted:
            for number, name in numbered.items():
                terminal.write(f"{'*' if name == self._assistant else ' '} {number}. {name}")
            terminal.write("Type /assistant and a number.\n", "dim")
        elif (name := numbered.get(wanted, wanted)) in names:
            self._options["assistant"] = name
            terminal.write(f"The assistant is {name}.\n", "dim")
        else:
            raise ChatError("invalid", f"/assistant: expected one of {', '.join(names)}, got {wanted!r}")


def _with_piped_text(question: str) -> str:
    if not sys.stdin or sys.stdin.isatty():
        return question
    try:
        piped = sys.stdin.buffer.read().decode("utf-8-sig").strip("\r\n")
    except UnicodeDecodeError:
        raise ChatError("invalid", "the piped input is not text in UTF-8") from None
    if "\0" in piped:
        raise ChatError("invalid", "the piped input is not text in UTF-8")
    return f"{piped}\n\n{question}" if piped.strip() else question


async def chat_in_terminal(flags: ChatFlags) -> None:
    question = None if flags.question is None else _with_piped_text(flags.question)
    terminal = Terminal()
    async with connect(flags.url, flags.session, token=flags.token, on_status=terminal.show_status) as chat:
        conversation = Conversation(chat, terminal, flags)
        await (conversation.converse() if question is None else conversation.answer(question))
