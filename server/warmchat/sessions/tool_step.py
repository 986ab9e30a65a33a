"""Makes the calls of one step of a turn. Each change of a call's status is stored before anything follows from it.

So after a crash, a finished call is never made again, and one that was under way is known to have been.
"""

import asyncio
import secrets
from collections.abc import Sequence
from typing import Any

from warmchat.assistants.toolbox import DECLINED, NOT_RUN, UNKNOWN_OUTCOME, Result, Toolbox
from warmchat.protocol.codecs import Frame
from warmchat.protocol.messages import Call, Message
from warmchat.sessions.log import Entry, SessionLog


def answer_key(turn: str, call: str) -> str:
    """A call's id follows from its prompt and seed, so another turn may have the same one."""
    return f"{turn} {call}"


class Answers:
    """The user's yes or no for each `answer_key`. Only the first answer counts."""

    def __init__(self) -> None:
        self.by_call: dict[str, bool] = {}
        self.has_new = asyncio.Event()

    def add(self, call: str, allow: bool) -> None:
        self.by_call.setdefault(call, allow)
        self.has_new.set()


class ToolStep:
    """The calls of the log's head, which is a finished reply of the running turn."""

    def __init__(self, log: SessionLog, toolbox: Toolbox | None) -> None:
        """`toolbox` is None if the assistant has lost its tools since the turn began."""
        self._log, self._toolbox, self._reply = log, toolbox, log.transcript.messages[log.transcript.head]
        self._calls = {call["id"]: call for call in self._reply.get("tool_calls", ())}
        self._running: dict[asyncio.Task[Result], str] = {}

    async def run(self, answers: Answers, cancelled: asyncio.Future[None]) -> None:
        """Return once every call has a result, or the turn is cancelled."""
        if not (toolbox := self._toolbox):
            return
        await toolbox.definitions()
        try:
            while not cancelled.done():
                answers.has_new.clear()
                await self._advance(toolbox, answers)
                if len(self._results()) == len(self._calls):
                    return
                answered = asyncio.create_task(answers.has_new.wait())
                try:
                    awaited: list[asyncio.Future[Any]] = [*self._running, answered, cancelled]
                    await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    answered.cancel()
                finished = [(self._running.pop(task), task.result()) for task in list(self._running) if task.done()]
                await self._store([self._finished(call, result) for call, result in finished])
        finally:
            for task in self._running:
                task.cancel()

    async def finish(self) -> list[Message]:
        """A message with each call's result. A call that has none is given up."""
        statuses, results = self._statuses(), self._results()
        unfinished = [call for call in self._calls if call not in results]
        outcomes = {call: UNKNOWN_OUTCOME if statuses.get(call) == "running" else NOT_RUN for call in unfinished}
        await self._store([self._finished(call, result) for call, result in outcomes.items()])
        messages, parent, results = [], self._reply["id"], self._results()
        for call in self._calls:
            message = Message(
                id=secrets.token_urlsafe(9),
                parent=parent,
                turn=self._reply["turn"],
                role="tool",
                content=results[call],
                tool_call_id=call,
            )
            if not (self._toolbox and self._toolbox.assistant.show_tool_results):
                message["hidden"] = True
            messages.append(message)
            parent = message["id"]
        return messages

    async def _advance(self, toolbox: Toolbox, answers: Answers) -> None:
        """Move on each call that is neither finished nor running here."""
        statuses, results, starting = self._statuses(), self._results(), []
        entries: list[Entry] = []
        for name, call in self._calls.items():
            status, answer = statuses.get(name), answers.by_call.pop(answer_key(self._reply["turn"], name), None)
            if name in results or name in self._running.values() or (status == "confirm" and answer is None):
                continue
            if status is None and toolbox.needs_confirmation(call):
                entries.append((self._event(call, "confirm"), None))
            elif status == "confirm" and not answer:
                entries.append(self._finished(name, DECLINED))
            elif status == "running" and not toolbox.is_repeatable(call):  # on a server that has died
                entries.append(self._finished(name, UNKNOWN_OUTCOME))
            else:
                entries.append((self._event(call, "running"), None))
                starting.append(name)
        await self._store(entries)
        for name in starting:
            key = f"{self._reply['id']}.{list(self._calls).index(name)}"
            self._running[asyncio.create_task(toolbox.call(self._calls[name], self._log.key.owner, key))] = name

    def _statuses(self) -> dict[str, str]:
        return {frame["call"]: frame["status"] for frame in self._log.tool_statuses}

    def _results(self) -> dict[str, str]:
        events = (event for event in self._log.step_events if event.frame["type"] == "tool")
        return {event.frame["call"]: event.private["result"] for event in events if event.private}

    def _event(self, call: Call, status: str) -> Frame:
        return {"type": "tool", "turn": self._reply["turn"], "call": call["id"], **call["function"], "status": status}

    def _finished(self, call: str, result: Result) -> Entry:
        return self._event(self._calls[call], result.status), {"result": result.text}

    async def _store(self, entries: Sequence[Entry]) -> None:
        if entries:
            await self._log.write(entries, retry=True)
