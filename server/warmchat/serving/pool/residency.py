"""A loading or loaded model, and the claims of the turns and requests that use it."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, Generic, Protocol, Self, TypeVar

from warmchat.errors import StartupError
from warmchat.protocol.errors import Refusal

STATUS_SECONDS = 0.25
# A load goes on this long after its last claim has ended, in case the client is only reloading its web page.
ABANDON_SECONDS = 10.0

Status = dict[str, Any]  # the fields of a `status` frame


class Service(Protocol):
    """What serves a loaded model's requests: a `Generator` or an `Embedder`."""

    def close(self) -> None:
        """It blocks, so call it on a thread."""


ServiceT = TypeVar("ServiceT", bound=Service)


class Abandoned(StartupError):
    """Ends a load that nobody waits for."""


class Resident(Generic[ServiceT]):
    """A loading or loaded model, with its claims. Only `report_progress` may be called off the event loop."""

    def __init__(self, name: str, on_release: Callable[[], None]) -> None:
        """`on_release` is called whenever one of its claims ends."""
        self.name, self._on_release = name, on_release
        self.service: ServiceT | None = None  # set while it is loaded
        self.failure: Refusal | None = None
        self.settled: asyncio.Future[None] = asyncio.get_running_loop().create_future()  # when its load has ended
        self.progress = ("Starting", 0, 0)  # the load's stage, done and total
        self.memory = 0  # its part of the budget, in bytes
        self.claims: set[Claim[ServiceT]] = set()
        self.last_used = time.monotonic()
        self.is_draining = False  # another model wants its memory, so new claims go to its `queue`
        self.is_leaving = False  # it is being unloaded or has failed, so a new claim starts another load
        self._abandon_timer: asyncio.TimerHandle | None = None
        self._queue: tuple[Resident[ServiceT], Callable[[], Resident[ServiceT]]] | None = None

    @property
    def is_needed(self) -> bool:
        return any(claim.is_needed for claim in self.claims)

    def status(self) -> Status:
        stage, done, total = self.progress
        status = {"state": "loading", "model": self.name, "stage": stage}
        return status | ({"done": done, "total": total} if total else {})

    def report_progress(self, stage: str, done: int, total: int) -> None:
        """Record the load's progress, on its thread. Raises `Abandoned` to stop a load that is no longer wanted."""
        if self.is_leaving:
            raise Abandoned
        self.progress = (stage, done, total)

    def queue(self, find: Callable[[], "Resident[ServiceT]"]) -> "Resident[ServiceT]":
        """A stand-in that holds the claims made while this model drains. It never loads.

        When the draining stops they move to what `find` returns: this model if it stays, and otherwise its next load.
        """
        if not self._queue:
            self._queue = Resident(self.name, lambda: None), find
            self._queue[0].progress = ("Waiting while another model has its turn", 0, 0)
        return self._queue[0]

    def stop_draining(self) -> None:
        self.is_draining = False
        if self._queue:
            (queue, find), self._queue = self._queue, None
            queue.settled.set_result(None)
            for claim in list(queue.claims):
                claim.move_to(find())

    def add_claim(self, claim: "Claim[ServiceT]") -> None:
        self.claims.add(claim)
        if self._abandon_timer:
            self._abandon_timer.cancel()

    def remove_claim(self, claim: "Claim[ServiceT]") -> None:
        self.claims.remove(claim)
        self.last_used = time.monotonic()
        if not (self.claims or self.settled.done()):
            self._abandon_timer = asyncio.get_running_loop().call_later(ABANDON_SECONDS, self._abandon)
        self._on_release()

    def _abandon(self) -> None:
        self.is_leaving |= not self.settled.done()


class Claim(Generic[ServiceT]):
    """Keeps a model in memory from its creation until its `with` block ends."""

    def __init__(self, resident: Resident[ServiceT], *, is_needed: bool = True, since: float | None = None) -> None:
        """`is_needed` is false for a `prepare`, which no busy model is unloaded for. `since` is when it was asked."""
        self.resident, self.is_needed = resident, is_needed
        self.since = time.monotonic() if since is None else since
        resident.add_claim(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resident.remove_claim(self)

    def move_to(self, resident: Resident[ServiceT]) -> None:
        self.resident.remove_claim(self)
        self.resident = resident
        resident.add_claim(self)

    @property
    def service(self) -> ServiceT:
        """The model's service. Read it once the load has ended; it raises `Refusal` if that failed."""
        self.check()
        assert self.resident.service
        return self.resident.service

    def check(self) -> None:
        """Raise `Refusal` if the load has failed."""
        if failure := self.resident.failure:
            raise Refusal(failure.code, str(failure), **failure.details)

    async def wait(
        self, report: Callable[[Status], None] = lambda _: None, unless: asyncio.Future[None] | None = None
    ) -> None:
        """Wait until the load has ended, or `unless` is done."""
        while not (self.resident.settled.done() or (unless and unless.done())):
            report(self.resident.status())
            endings = [self.resident.settled, *filter(None, [unless])]  # the claim may have moved since the last wait
            await asyncio.wait(endings, timeout=STATUS_SECONDS, return_when=asyncio.FIRST_COMPLETED)
