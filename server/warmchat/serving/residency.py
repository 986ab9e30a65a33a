"""One stay of a model in memory, from the start of its load to its unloading, and the claims that keep it there."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, Generic, Protocol, Self, TypeVar

from warmchat.errors import StartupError
from warmchat.protocol.errors import Refusal

STATUS_SECONDS = 0.25
# A load goes on this long after its last claim has gone, as that may have been a page that is being reloaded.
ABANDON_SECONDS = 10.0

Status = dict[str, Any]  # the fields of a `status` frame


class Service(Protocol):
    """What a loaded model does for requests."""

    def close(self) -> None:
        """It blocks, so call it on a thread."""


ServiceT = TypeVar("ServiceT", bound=Service)


class Abandoned(StartupError):
    """Ends a load that nobody waits for."""


class Resident(Generic[ServiceT]):
    """Use it on the event loop, but for `report_progress`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.service: ServiceT | None = None  # set while it is loaded
        self.failure: Refusal | None = None
        self.settled: asyncio.Future[None] = asyncio.get_running_loop().create_future()  # when its load has ended
        self.progress = ("Starting", 0, 0)  # the load's stage, done and total
        self.memory = 0  # its part of the budget, in bytes
        self.claims = 0
        self.idle = asyncio.Event()  # set while it has no claims
        self.last_used = time.monotonic()
        self.is_needed = False  # by a turn or a request, and not only by a `prepare`
        self.is_leaving = False  # it takes no new claims, which get another `Resident`
        self._abandon_timer: asyncio.TimerHandle | None = None

    def status(self) -> Status:
        stage, done, total = self.progress
        status = {"state": "loading", "model": self.name, "stage": stage}
        return status | ({"done": done, "total": total} if total else {})

    def report_progress(self, stage: str, done: int, total: int) -> None:
        """The load's thread calls it, and is stopped here."""
        if self.is_leaving:
            raise Abandoned
        self.progress = (stage, done, total)

    def add_claim(self) -> None:
        self.claims += 1
        self.idle.clear()
        if self._abandon_timer:
            self._abandon_timer.cancel()

    def remove_claim(self) -> None:
        self.claims -= 1
        self.last_used = time.monotonic()
        if not self.claims:
            self.idle.set()
            if not self.settled.done():
                self._abandon_timer = asyncio.get_running_loop().call_later(ABANDON_SECONDS, self._abandon)

    def _abandon(self) -> None:
        self.is_leaving |= not self.settled.done()


class Claim(Generic[ServiceT]):
    """Keeps a model in memory from its creation until its `with` block ends."""

    def __init__(self, resident: Resident[ServiceT]) -> None:
        self.resident = resident
        resident.add_claim()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resident.remove_claim()

    @property
    def service(self) -> ServiceT:
        """Once the load has ended. Raises as `check` does."""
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
        endings = [self.resident.settled, *filter(None, [unless])]
        while not any(ending.done() for ending in endings):
            report(self.resident.status())
            await asyncio.wait(endings, timeout=STATUS_SECONDS, return_when=asyncio.FIRST_COMPLETED)
