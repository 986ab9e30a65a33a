"""Reads and writes the terminal for `warmchat chat`."""

import asyncio
import io
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.output import create_output
from rich.console import Console

from warmchat.client.reply import Reply
from warmchat.client.tool_steps import ToolStep
from warmchat.protocol.messages import Message, images_in, text_of
from warmchat.terminal_text import inert

ENDINGS = {"cancelled": "stopped", "length": "reached the token limit"}


def one_line(text: str) -> str:
    """Escape whatever is invisible or starts a line, so that a call can neither hide text nor pass for other output."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def describe_step(step: ToolStep) -> str:
    call = f"{step.name}({step.arguments})"
    return one_line(
        {"confirm": f"wants to run {call}", "running": f"runs {call}"}.get(step.status, f"{step.name}: {step.status}")
    )


def describe(message: Message) -> str:
    usage, timing = message["usage"], message["timing"]
    facts = [f"{usage['cached_tokens']} of {usage['prompt_tokens']} prompt tokens reused"]
    if (first := timing["first_token_ms"]) is not None:
        facts.append(f"first token {first:.0f} ms")
        if usage["completion_tokens"] > 1 and timing["total_ms"] > first:
            facts.append(f"{(usage['completion_tokens'] - 1) * 1000 / (timing['total_ms'] - first):.0f} tokens/s")
    if "dropped" in message:
        facts.append(f"{message['dropped']} old messages left out")
    window = message.get("window")
    if window and "summary" in window:
        facts.append("a summary stood for them")
    if window and "cleared" in window:
        facts.append(f"{window['cleared']} old tool results left out")
    if message.get("context_full"):
        facts.append("the model's context is full")
    elif ending := message.get("error") or ENDINGS.get(message["reason"] or ""):
        facts.append(ending)
    return " · ".join(facts)


def calls_in(message: Message) -> list[str]:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return [one_line(f"calls {function['name']}({function['arguments']})") for function in functions]


@contextmanager
def ctrl_c_cancels(task: asyncio.Task[Any]) -> Iterator[None]:
    loop = asyncio.get_running_loop()
    previous = signal.signal(signal.SIGINT, lambda *_: loop.call_soon_threadsafe(task.cancel))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


async def _piped_line() -> str | None:
    """Read a line on a daemon thread, bypassing stdin's buffer and its lock, so that Ctrl-C can exit at once."""
    line: Future[bytes] = Future()
    line.set_running_or_notify_cancel()
    unbuffered = io.FileIO(sys.stdin.fileno(), closefd=False)
    threading.Thread(target=lambda: line.set_result(unbuffered.readline()), daemon=True).start()
    return (await asyncio.wrap_future(line)).decode("utf-8-sig", "replace") or None


async def _ask(reply: Reply, step: ToolStep) -> None:
    """Anything but a yes declines the call, and Ctrl-C stops the reply."""
    prompt: PromptSession[str] = PromptSession(output=create_output(sys.stderr))
    try:
        answer = await prompt.prompt_async("Allow it? [y/N] ", handle_sigint=False)
    except KeyboardInterrupt:
        await reply.cancel()
    except EOFError:
        await step.confirm(False)
    else:
        await step.confirm(answer.strip().lower() in ("y", "yes"))


class Terminal:
    def __init__(self) -> None:
        self._console = Console(highlight=False)
        self._stderr = Console(highlight=False, stderr=True)
        self._status_shown = False
        self._model: str | None = None  # of the last reply shown

    @cached_property
    def _prompt(self) -> PromptSession[str] | None:
        """Made only when it is needed, as on Windows that takes a console, which a redirected stdout is not."""
        if not sys.stdin.isatty():
            return None
        return PromptSession(output=create_output(always_prefer_tty=True) if sys.platform == "win32" else None)

    @property
    def is_interactive(self) -> bool:
        return self._prompt is not None

    def on_typing(self, listener: Callable[[str], None]) -> None:
        if self._prompt:
            self._prompt.default_buffer.on_text_changed += lambda buffer: listener(buffer.text)

    def write(self, text: str, style: str | None = None, end: str = "\n") -> None:
        if self._status_shown:
            self._console.file.write("\r\x1b[K")
            self._status_shown = False
        self._console.out(inert(text), style=style, end=end)

    def show_status(self, status: dict[str, Any]) -> None:
        if self._console.is_terminal and not (self._prompt and self._prompt.app.is_running):
            share = f" {status['done'] / status['total']:.0%}" if status.get("total") else ""
            self.write(f"{status.get('stage', status['state'])}{share}...", "dim", end="")
            self._status_shown = True

    async def read(self, draft: str) -> str | None:
        """The next message, or None at the end of input."""
        if self._prompt is None:
            return await _piped_line()
        try:
            return await self._prompt.prompt_async("> ", default=draft)
        except KeyboardInterrupt:
            return "" if self._prompt.default_buffer.text else None
        except EOFError:
            return None

    async def show_step(self, reply: Reply, step: ToolStep) -> None:
        """Show a tool's status, and ask if it needs a yes. This uses stderr, so that an answer can be piped on."""
        self.write("", end="")  # clears the status
        self._stderr.out(describe_step(step), style="cyan")
        if step.status != "confirm":
            return
        if not self.is_interactive:
            self._stderr.out("There is no terminal to ask in, so the answer is no.", style="dim")
            await step.confirm(False)
            return
        # Withdraw the question if another client answers it, or the turn ends.
        waits = [asyncio.create_task(reply._outdated(step)), asyncio.create_task(_ask(reply, step))]
        try:
            done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
            await asyncio.wait(waits)
        for wait in done:
            wait.result()

    def _note_model(self, message: Message) -> None:
        """Name the model of a past reply where it differs from the one before."""
        if (model := message.get("model", self._model)) != self._model:
            self.write(f"[{model}]", "dim")
        self._model = model

    def recall(self, message: Message) -> None:
        text = "[image] " * len(images_in(message["content"])) + (
            "[erased]" if "erased" in message else text_of(message)
        )
        if message["role"] == "user":
            self.write(f"> {text}")
            return
        self._note_model(message)
        if reasoning := message.get("reasoning"):
            self.write(f"{reasoning}\n", "dim")
        if message["role"] == "tool":
            self.write(f"result: {'[hidden]' if message.get('hidden') else text}", "cyan")
        elif text:
            self.write(text)
        for call in calls_in(message):
            self.write(call, "cyan")
        self.write("")

    async def stream(self, reply: Reply) -> None:
        showing = asyncio.create_task(self._show(reply))
        try:
            # Ctrl-C asks the server to stop. A second Ctrl-C stops waiting, as the server may be unreachable.
            for _ in range(2):
                with ctrl_c_cancels(waiting := asyncio.create_task(asyncio.wait([showing]))):
                    await asyncio.wait([waiting])
                if showing.done():
                    showing.result()
                    return
                await reply.cancel()
            self.write("")
        finally:
            showing.cancel()

    async def _show(self, reply: Reply) -> None:
        previous = None  # the kind of the last piece
        async for piece in reply.with_tools():
            if piece[0] == "tool":
                if previous in ("reasoning", "text"):
                    self.write("")
                await self.show_step(reply, piece[1])
            else:
                gap = "\n\n" if previous not in (None, "tool", piece[0]) else ""
                self.write(gap + piece[1], "dim" if piece[0] == "reasoning" else None, end="")
            previous = piece[0]
        message = await reply.result()
        if previous or not reply.tool_calls:
            self.write("")
        for call in calls_in(message):
            self.write(call, "cyan")
        self.write(f"[{describe(message)}]\n", "dim")
