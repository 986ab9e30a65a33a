"""The memory that loaded models share. It makes room for a model by unloading the least recently used."""

import asyncio
import gc
import logging
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from warmchat.engine.device_lock import DeviceLock
from warmchat.errors import StartupError
from warmchat.heap import release_freed_memory
from warmchat.serving.pool.residency import Abandoned, Resident

log = logging.getLogger(__name__)

COLLECTION_PAUSES = (0.005, 0.05, 0.5)  # in seconds
DEFAULT_SHARE = 0.9  # of the memory that is free before the first model loads
WAITING_FOR_REPLIES = ("Waiting for another model's replies to end", 0, 0)


class NoIdleModel(StartupError):
    """Ends a load that only a `prepare` asked for, when it would need the memory of a busy model."""


async def _collect(service: Callable[[], object]) -> None:
    """Collect garbage until the weak reference to an unloaded service is dead.

    An engine has reference cycles, so only a collection frees it, and its threads may hold it for a moment longer.
    """
    for pause in COLLECTION_PAUSES:
        await asyncio.sleep(pause)
        gc.collect()
        if service() is None:
            return
    log.warning("An unloaded model is still in use, so its memory will return later")


def _has_claim_from_before(moment: float, residents: list[Resident[Any]]) -> bool:
    return any(claim.since <= moment for resident in residents for claim in resident.claims)


def may_open(share: "Share | None") -> Callable[[str], bool]:
    """Which models an adapter may name as its base. The operator's own `--model` may name any."""
    return share.is_allowed if share and not share.is_default else lambda _: True


class MemoryBudget:
    """Divides the budget among the loaded models. Only `total` and `spare` may be called off the event loop.

    Loads take memory one at a time: a load holds a lock from its first `reserve` to `end_load`. Otherwise two
    half-loaded models could each wait for the other's memory.

    A load that needs a busy model's memory first waits for the replies that were running when it asked, and blocks
    nobody meanwhile. If newer replies are running by then, the busy model drains: its new turns wait. Otherwise a model
    that is never idle would keep the other out for ever. The draining stops as soon as no turn needs the new model.
    """

    def __init__(self, total: int | None) -> None:
        self._total = total
        self.residents: list[Resident[Any]] = []  # those that hold memory
        self._load_lock = asyncio.Lock()
        self._loading: Resident[Any] | None = None
        self._unloading = asyncio.Lock()
        self._changed = asyncio.Event()

    @property
    def known_total(self) -> int | None:
        return self._total

    def total(self, free_memory: int) -> int:
        """The memory budget. If no flag sets it, it is fixed at the first call, as a share of the free memory."""
        self._total = self._total or int(DEFAULT_SHARE * free_memory)
        return self._total

    def spare(self) -> int:
        """What no model holds. It can only grow while the caller's load holds the lock."""
        return (self._total or 0) - sum(each.memory for each in list(self.residents))

    def note_change(self) -> None:
        """Wake the loads that wait for memory, as a claim has ended or a model has gone."""
        self._changed.set()
        self._changed.clear()

    async def reserve(self, resident: Resident[Any], size: int) -> None:
        """Unload other models until this one can hold `size` bytes in all. `size` is at most the budget."""
        earlier_progress, asked_at = resident.progress, time.monotonic()
        if self._loading is not resident:
            # Wait before taking the lock, so that a model that needs no busy one's memory can load meanwhile.
            while resident.is_needed and _has_claim_from_before(asked_at, self._victims(resident, size)):
                resident.progress = WAITING_FOR_REPLIES
                await self._changed.wait()
            resident.progress = ("Waiting for another model to load", 0, 0)
            await self._load_lock.acquire()
            self._loading = resident
            self.residents.append(resident)
        for victim in await self._take_victims(resident, size, asked_at):
            resident.progress = ("Unloading another model", 0, 0)
            await self.unload(victim)
        resident.memory, resident.progress = size, earlier_progress

    def end_load(self, resident: Resident[Any]) -> None:
        if self._loading is resident:
            self._loading = None
            self._load_lock.release()

    async def unload(self, resident: Resident[Any]) -> None:
        """Close the model and return its memory to the budget. After a failed load, free what that left."""
        async with self._unloading:
            if resident.service:
                service, closing = weakref.ref(resident.service), asyncio.to_thread(resident.service.close)
                resident.service = None
                await closing
                await _collect(service)
                log.info("A model was unloaded", extra={"model": resident.name})
            elif resident in self.residents:
                gc.collect()
            if resident in self.residents:
                await asyncio.to_thread(release_freed_memory)
                self.residents.remove(resident)
                self.note_change()

    async def wait_for_unloading(self) -> None:
        """Wait for an unloading that is under way, as that model is still writing its KV to disk."""
        async with self._unloading:
            pass

    async def _take_victims(self, newcomer: Resident[Any], size: int, asked_at: float) -> list[Resident[Any]]:
        """Wait until enough models are idle at once, then mark them as leaving. None is unloaded before that."""
        try:
            while victims := self._victims(newcomer, size):
                is_blocked = any(victim.claims for victim in victims)
                if not newcomer.claims or (is_blocked and not newcomer.is_needed):
                    newcomer.is_leaving = True
                    raise NoIdleModel if newcomer.claims else Abandoned
                if not is_blocked:
                    break
                self._drain_only([] if _has_claim_from_before(asked_at, victims) else victims)
                newcomer.progress = WAITING_FOR_REPLIES
                await self._changed.wait()
            for victim in victims:
                victim.is_leaving = True
            return victims
        finally:
            self._drain_only([])

    def _drain_only(self, victims: list[Resident[Any]]) -> None:
        for resident in self.residents:
            if resident in victims:
                resident.is_draining = True
            else:
                resident.stop_draining()

    def _victims(self, newcomer: Resident[Any], size: int) -> list[Resident[Any]]:
        """The models to unload so that `size` bytes fit: idle ones first, and the least recently used among equals.

        A model that already drains comes before other busy ones, or the choice could alternate between two for ever.
        """
        assert self._total
        others = [each for each in self.residents if each is not newcomer]
        others.sort(key=lambda each: (bool(each.claims), not each.is_draining, each.last_used))
        excess, victims = size + sum(each.memory for each in others) - self._total, []
        while excess > 0 and others:
            victims.append(others.pop(0))
            excess -= victims[-1].memory
        for victim in victims[::-1]:  # a small model stays if a larger one has to go anyway
            if excess + victim.memory <= 0:
                victims.remove(victim)
                excess += victim.memory
        return victims


@dataclass(frozen=True)
class Share:
    """A load's access to what all models share: the budget and the device. Call it from the load's thread."""

    total: Callable[[int], int]  # see `MemoryBudget.total`
    reserve: Callable[[int], None]  # see `MemoryBudget.reserve`; it blocks
    spare: Callable[[], int]  # see `MemoryBudget.spare`
    device: DeviceLock
    is_allowed: Callable[[str], bool]
    is_default: bool  # whether the model is `--model`
    is_first: bool  # whether this is the server's first load
