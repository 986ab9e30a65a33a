"""The tools that the server runs during a turn: their statuses, and the user's answers to those that need a yes."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from warmchat.protocol.codecs import Frame


@dataclass(frozen=True, slots=True)
class ToolStep:
    """A call's new status. With the status `confirm`, the turn waits until `await step.confirm(allow)`."""

    turn: str
    call: str
    name: str
    arguments: str  # JSON that the model wrote
    status: Literal["confirm", "running", "done", "failed", "declined"]
    confirm: Callable[[bool], Awaitable[None]] = field(compare=False, repr=False)


ToolListener = Callable[[ToolStep], object]  # a plain or async function


class ToolSteps:
    """The state of the running turn's calls."""

    def __init__(self, confirm: Callable[[str, bool], Awaitable[None]]) -> None:
        self.turn: str | None = None  # the running turn, once it has called a tool
        self.latest: dict[str, ToolStep] = {}  # by call id
        self.answers: dict[str, Frame] = {}  # `confirm` frames by call id, until the call has another status
        self._confirm = confirm

    def follow(self, turn: str | None) -> None:
        """Forget the calls of any other turn."""
        if turn != self.turn:
            self.turn, self.latest, self.answers = turn, {}, {}

    def note(self, event: Frame) -> ToolStep | None:
        """Take in a `tool` event. Returns its step, or None if that is known already, as it may be in a snapshot."""
        self.follow(event["turn"])
        call, status = event["call"], event["status"]
        step = ToolStep(event["turn"], call, event["name"], event["arguments"], status, partial(self._confirm, call))
        if status != "confirm":
            self.answers.pop(call, None)
        if self.latest.get(call) == step:
            return None
        self.latest[call] = step
        return step

    def answer(self, call: str, allow: bool) -> Frame | None:
        """The frame to send, or None if the call is not waiting. The first answer stands."""
        if call not in self.latest or self.latest[call].status != "confirm":
            return None
        return self.answers.setdefault(call, {"type": "confirm", "turn": self.turn, "call": call, "allow": allow})
