"""What sessions ask of a store. Every method raises `StoreUnavailable` when it cannot reach or write its storage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from warmchat.protocol.codecs import Frame
from warmchat.protocol.messages import ROOT, Message


class StoreUnavailable(Exception):
    """The outcome of the call is unknown. The message is safe to log."""


class SessionKey(NamedTuple):
    owner: str
    id: str


@dataclass(frozen=True, slots=True)
class Meta:
    model: str
    created: float
    updated: float
    head: str = ROOT
    size: int = 0  # bytes of messages
    usage: dict[str, int] = field(default_factory=dict)  # token counts, summed over all turns
    cache: dict[str, Any] | None = None  # the host and device on which the last turn left its KV
    running: dict[str, Any] | None = None  # the running turn's private record


@dataclass(frozen=True, slots=True)
class Event:
    seq: int
    writer: str
    frame: Frame  # what clients get, less `seq` and `cursor`
    private: dict[str, Any] | None = None  # what recovery needs


@dataclass(frozen=True, slots=True)
class Signal:
    """A message to whoever else follows the session. It is not stored."""

    kind: Literal["cancel", "present", "released", "deleted", "missed"]  # the last is the store's: it was cut off
    turn: str = ""


@dataclass(frozen=True, slots=True)
class Append:
    """One atomic change to a session. It applies only if the log ends at `after` and `writer` holds the session.

    A writer whose lease has run out never holds it again, and nobody can claim it while another's lease lasts.
    Creating a session takes `after` 0, `claim`, `meta` and an event.
    """

    key: SessionKey
    writer: str  # the fencing token
    after: int
    events: Sequence[Event] = ()
    claim: bool = False  # take the session over from any other writer
    title: str = ""  # used only while the session has none
    meta: Meta | None = None
    messages: Sequence[Message] = ()  # added, or replaced in place
    turns: dict[str, str] = field(default_factory=dict)  # idempotency keys, and what to remember of each
    keep_from: int = 0  # drop the events before this one, which must not be beyond the last
    leased: bool = False  # a turn is running after it, so the writer gets a fresh lease; or else it has none


@dataclass(frozen=True, slots=True)
class Stored:
    title: str
    meta: Meta
    messages: list[Message]  # in the order added; a running reply has only its opening text
    turns: dict[str, str]
    events: list[Event]  # never empty


@dataclass(frozen=True, slots=True)
class Summary:
    id: str
    title: str
    created: float
    updated: float


Listener = Callable[[Event | Signal], None]


class Hold(NamedTuple):
    key: SessionKey
    writer: str


class Leases(Protocol):
    """How servers that share a store keep out of each other's way. A store for one server has nothing to do here."""

    async def left(self, key: SessionKey) -> float:
        """Seconds until the session can be claimed."""

    async def renew(self, holds: Sequence[Hold]) -> None:
        """One that has run out stays so."""

    async def release(self, holds: Sequence[Hold]) -> None:
        """End them now, and tell whoever follows those sessions."""

    async def orphans(self) -> list[SessionKey]:
        """A few sessions whose running turn may have no server. Each is given to one caller at a time."""

    async def dismiss(self, key: SessionKey) -> None:
        """It has turned out to be no orphan."""


class Store(Protocol):
    leases: Leases
    description: str

    async def append(self, batch: Sequence[Append]) -> list[bool]:
        """Commit the changes together, and say which applied. Repeating a session's last one is harmless."""

    async def load(self, key: SessionKey) -> Stored | None: ...

    async def subscribe(self, key: SessionKey, after: int, listener: Listener) -> None:
        """Pass on the events after `after`, and all signals. The listener must expect repeats, and check for gaps."""

    async def unsubscribe(self, key: SessionKey, listener: Listener) -> None:
        """Never raises."""

    async def signal(self, key: SessionKey, signal: Signal) -> None: ...

    async def ask_to_forget(self, key: SessionKey) -> None:
        """Have the other servers drop their KV of a session."""

    async def on_forget(self, listener: Callable[[SessionKey], None]) -> None: ...

    async def summaries(self, owner: str, before: tuple[float, str] | None, limit: int) -> list[Summary]:
        """An owner's sessions in falling order of `(updated, id)`."""

    async def unused_since(self, time: float, limit: int) -> list[SessionKey]: ...

    async def rename(self, key: SessionKey, title: str) -> bool: ...

    async def delete(self, key: SessionKey, at: int | None = None) -> bool:
        """With `at`, only if that is still its last event."""

    async def check(self) -> None:
        """Make a write that changes nothing, to see that one can be made."""

    async def close(self) -> None: ...
