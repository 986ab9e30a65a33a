"""The session store's interface. Its methods raise `StoreUnavailable` when they cannot reach or write the storage."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from warmchat.protocol.codecs import Frame
from warmchat.protocol.messages import ROOT, Message


class StoreUnavailable(Exception):
    """The call may or may not have taken effect. The message has no secrets or user text, so it is safe to log."""


class SessionDamaged(StoreUnavailable):
    def __init__(self, parts: Sequence[str]) -> None:
        super().__init__(
            f"the stored session is damaged in {', '.join(parts[:3])}: GET /v1/sessions/ID exports the rest, "
            "and DELETE removes it"
        )


class SessionKey(NamedTuple):
    owner: str
    id: str


@dataclass(frozen=True, slots=True)
class Meta:
    model: str
    created: float
    updated: float
    head: str = ROOT
    size: int = 0  # the total size of the messages, in bytes
    usage: dict[str, int] = field(default_factory=dict)  # token counts, summed over all turns
    cache: dict[str, Any] | None = None  # the host and device on which the last turn left its KV
    running: dict[str, Any] | None = None  # what another server needs to take over the running turn
    assistant: str | None = None  # that it was begun with


@dataclass(frozen=True, slots=True)
class Event:
    seq: int
    writer: str
    frame: Frame  # the frame that clients get, without `seq` and `cursor`
    private: dict[str, Any] | None = None  # data for crash recovery, never sent to clients


@dataclass(frozen=True, slots=True)
class Signal:
    """A notification to a session's subscribers. It is not stored, so it can be lost.

    - `cancel`: the server that runs `turn` should cancel it.
    - `answer`: that server should close the turn's reasoning.
    - `allow`, `deny`: the user's answer to a tool call. `turn` has the turn's key, a space and the call's id.
    - `present`: another server has a socket attached, so the running turn is not abandoned.
    - `released`: the lease was given up, so the running turn can be taken over at once.
    - `deleted`: the session was deleted.
    - `missed`: sent by the store itself after it lost its subscription, as events may have been missed.
    """

    kind: Literal["cancel", "answer", "allow", "deny", "present", "released", "deleted", "missed"]
    turn: str = ""


class Erasure(NamedTuple):
    """Text has been removed from a session, so every server must drop its copies."""

    key: SessionKey
    message: str | None = None  # only paths through this message have lost text; None if any path may have

    @classmethod
    def of_identity(cls, owner: str) -> "Erasure":
        """All of an identity's text has been removed. No session has an empty id."""
        return cls(SessionKey(owner, ""))

    @property
    def is_of_identity(self) -> bool:
        return not self.key.id


class Row(NamedTuple):
    """A message as it is stored."""

    id: str
    body: str
    words: str  # what a search looks through


class Encoded(NamedTuple):
    events: list[str]
    rows: list[Row]


@dataclass(slots=True)  # not frozen: that takes three times as long to make, and every delta needs one
class Append:
    """One atomic change to a session. It applies only if the log's last `seq` is `after` and `writer` owns the session.

    A writer whose lease has expired never owns the session again, and nobody can claim a session while another
    writer's lease is valid. To create a session, pass `after=0`, `claim=True`, `meta` and at least one event.
    """

    key: SessionKey
    writer: str  # the fencing token
    after: int
    events: Sequence[Event] = ()
    claim: bool = False  # take the session over from any other writer
    title: str = ""  # ignored if the session already has a title
    meta: Meta | None = None
    messages: Sequence[Message] = ()  # added, or replaced in place
    turns: dict[str, str] = field(default_factory=dict)  # idempotency keys to add, each with a value to store
    keep_from: int = 0  # drop the events with a lower `seq`; it must not exceed the last event's `seq`
    leased: bool = False  # True renews the writer's lease, as a turn is still running; False clears the lease
    added: int = 0  # how many of the first `messages` are new to the session, and so may be staged
    staged: int = 0  # how many of the first `messages` have been staged
    encoded: Encoded | None = None  # `events` and the messages that were not staged, if they have been encoded ahead
    metadata: dict[str, Any] | None = None  # only for an append that creates the session

    @property
    def is_only_an_event(self) -> bool:
        """As a delta is. The stores write many of these at once."""
        others = self.claim, self.title, self.meta, self.messages, self.turns, self.keep_from
        return len(self.events) == 1 and not any(others)


@dataclass(frozen=True, slots=True)
class Stored:
    title: str
    meta: Meta
    messages: list[Message]  # in the order added; a running reply has only its prefix, as its deltas are in `events`
    turns: dict[str, str]
    events: list[Event]  # never empty, unless it is damaged
    damaged: tuple[str, ...] = ()  # the parts that could not be read, and are left out
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Summary:
    id: str
    title: str
    created: float
    updated: float
    metadata: dict[str, Any] = field(default_factory=dict)
    assistant: str | None = None


class Matches(NamedTuple):
    """What a search has found in some of a session's messages."""

    masks: dict[str, int]  # for each message that has any of the words, a bit for each word that it has
    rest: str | None  # where `Store.scan_rest` goes on, or None if no message is left


class Scanned(NamedTuple):
    """A session that a search has looked at."""

    id: str
    title: str
    updated: float
    matches: Matches


class DayUsage(NamedTuple):
    """The tokens that one identity has used in one day."""

    day: str  # an ISO date, in UTC
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


Listener = Callable[[Event | Signal], None]


class Hold(NamedTuple):
    """Identifies a lease: the session, and the fencing token of the writer that owns it."""

    key: SessionKey
    writer: str


class Leases(Protocol):
    """Ensures that only one server at a time runs a session's turn. In a single-server store these do nothing."""

    async def left(self, key: SessionKey) -> float:
        """Seconds until the session can be claimed."""

    async def renew(self, holds: Sequence[Hold]) -> None:
        """Extend these leases. A lease that has already expired is not renewed."""

    async def release(self, holds: Sequence[Hold]) -> None:
        """End these leases now, and send `released` to the sessions' subscribers."""

    async def orphans(self) -> list[SessionKey]:
        """Return a few sessions whose running turn may have lost its server. Each goes to one caller at a time."""

    async def dismiss(self, key: SessionKey) -> None:
        """Stop returning this session from `orphans`, as the caller found that it has no running turn."""


class Store(Protocol):
    leases: Leases
    description: str

    async def append(self, batch: Sequence[Append]) -> list[bool]:
        """Commit the batch, and return which appends applied. Retrying a session's last append is harmless."""

    async def stage(self, append: Append, rows: list[Row]) -> bool:
        """Write an append's next new messages, after the `append.staged` earlier ones, without showing them yet.

        The append then commits them all at once. Returns False if it can no longer apply, as when another writer's
        append has discarded them.
        """

    async def unstage(self, append: Append) -> None:
        """Discard what has been staged for an append that failed."""

    async def load(self, key: SessionKey) -> Stored | None: ...

    async def last_write(self, key: SessionKey) -> tuple[int, str] | None:
        """The session's last `seq`, and the token of the writer that owns it."""

    async def subscribe(self, key: SessionKey, after: int, listener: Listener) -> None:
        """Call `listener` with each event whose `seq` is above `after`, and with every signal.

        Events can be delivered twice or missed, so the listener must ignore repeats and check for gaps.
        """

    async def unsubscribe(self, key: SessionKey, listener: Listener) -> None:
        """Never raises."""

    async def signal(self, key: SessionKey, signal: Signal) -> None: ...

    async def announce(self, erasure: Erasure) -> None:
        """Tell the other servers, and wait until they have dropped their copies."""

    async def on_erasure(self, forget: Callable[[Erasure], Awaitable[None]]) -> None:
        """Call `forget` for each erasure that another server announces."""

    async def summary(self, key: SessionKey) -> Summary | None: ...

    async def summaries(self, owner: str, before: tuple[float, str] | None, limit: int) -> list[Summary]:
        """List an owner's sessions in descending order of `(updated, id)`."""

    async def scan(self, owner: str, before: tuple[float, str] | None, words: Sequence[str]) -> list[Scanned]:
        """Look for folded words in the next few of an owner's sessions, in the order of `summaries`.

        One call does a bounded amount of work, so it leaves a long session to `scan_rest`.
        """

    async def scan_rest(self, key: SessionKey, words: Sequence[str], rest: str) -> Matches:
        """Look through the next few messages of a long session."""

    async def message(self, key: SessionKey, name: str) -> Message | None: ...

    async def complete_index(self) -> None:
        """Finish any migration that opening the store has left to the background."""

    async def set_metadata(self, key: SessionKey, metadata: dict[str, Any]) -> None: ...

    async def scrub(self, erasures: Sequence[Erasure]) -> None:
        """Remove the copies of erased and deleted text that the storage has kept in its own files."""

    async def unused_since(self, time: float, limit: int) -> list[SessionKey]: ...

    async def session_keys(self, owner: str | None = None) -> list[SessionKey]:
        """One owner's sessions, or everyone's. Each that exists throughout the call is listed, even if it is in use."""

    async def rename(self, key: SessionKey, title: str) -> bool: ...

    async def delete(self, key: SessionKey, at: int | None = None) -> bool:
        """Return whether the session was deleted. With `at`, delete it only if that is still its last `seq`."""

    async def add_usage(self, owner: str, usage: DayUsage) -> None:
        """Add to an owner's counts for that day, atomically. Deleting sessions does not lower them."""

    async def restore_usage(self, owner: str, usage: DayUsage) -> None:
        """Raise each of an owner's counts for that day to at least this. Repeating it changes nothing."""

    async def usage(self, owner: str, since: str = "") -> list[DayUsage]:
        """An owner's days from `since` on, oldest first."""

    async def usage_owners(self, after: str | None, limit: int) -> list[str]:
        """List the owners that have usage, in ascending order."""

    async def delete_usage(self, owner: str) -> None: ...

    async def check(self) -> None:
        """Test that the store is writable, with a write that changes nothing."""

    async def close(self) -> None: ...
