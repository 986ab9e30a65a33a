"""The memory that loaded models share. It makes room for a model by unloading the least recently used."""

import asyncio
import gc
import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from warmchat.engine.device_lock import DeviceLock
from warmchat.errors import StartupError
from warmchat.heap import release_freed_memory
from warmchat.serving.residency import Abandoned, Resident

log = logging.getLogger(__name__)

COLLECTION_PAUSES = (0.005, 0.05, 0.5)  # in seconds
DEFAULT_SHARE = 0.9  # of the memory that is free before the first model loads


class NoIdleModel(StartupError):
    """A model that is only being prepared for would have to wait for other models' replies."""


async def _collect(service: Callable[[], object]) -> None:
    """An engine is full of reference cycles. The threads that have just finished with it may hold it for a moment."""
    for pause in COLLECTION_PAUSES:
        await asyncio.sleep(pause)
        gc.collect()
        if service() is None:
            return
    log.warning("An unloaded model is still in use, so its memory will return later")


class MemoryBudget:
    """Use it on the event loop, but for `total`.

    One model at a time holds the turn to load, from its first `reserve` to `end_load`. So no two models that are half
    loaded can wait for each other's memory.
    """

    def __init__(self, total: int | None) -> None:
        self._total = total
        self.residents: list[Resident[Any]] = []  # those that hold memory
        self._turn = asyncio.Lock()
        self._loading: Resident[Any] | None = None
        self._unloading = asyncio.Lock()

    @property
    def known_total(self) -> int | None:
        return self._total

    def total(self, free_memory: int) -> int:
        """The first call decides the default."""
        self._total = self._total or int(DEFAULT_SHARE * free_memory)
        return self._total

    async def reserve(self, resident: Resident[Any], size: int) -> None:
        """Return once the model may hold `size` bytes in all, which is at most the total."""
        earlier_progress = resident.progress
        if self._loading is not resident:
            resident.progress = ("Waiting for another model to load", 0, 0)
            await self._turn.acquire()
            self._loading = resident
            self.residents.append(resident)
        victims = self._victims(resident, size)
        is_blocked = any(victim.claims for victim in victims)
        if victims and (not resident.claims or (is_blocked and not resident.is_needed)):
            resident.is_leaving = True
            raise NoIdleModel if resident.claims else Abandoned
        # Their new turns wait for a new load, or a model that is never idle would keep this one out for ever.
        for victim in victims:
            victim.is_leaving = True
        for victim in victims:
            resident.progress = ("Waiting for another model's replies to end", 0, 0)
            await victim.idle.wait()
            resident.progress = ("Unloading another model", 0, 0)
            await self.unload(victim)
        resident.memory, resident.progress = size, earlier_progress

    def end_load(self, resident: Resident[Any]) -> None:
        if self._loading is resident:
            self._loading = None
            self._turn.release()

    async def unload(self, resident: Resident[Any]) -> None:
        """Also frees what a failed load has left."""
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

    async def wait_for_unloading(self) -> None:
        """A model that is being unloaded still writes KV to the disk."""
        async with self._unloading:
            pass

    def _victims(self, newcomer: Resident[Any], size: int) -> list[Resident[Any]]:
        """Idle models go first."""
        assert self._total
        others = [each for each in self.residents if each is not newcomer]
        others.sort(key=lambda each: (each.claims > 0, each.last_used))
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
    """What a load is told of the server's other models. Its thread makes the calls."""

    total: Callable[[int], int]  # see `MemoryBudget.total`
    reserve: Callable[[int], None]  # see `MemoryBudget.reserve`; it blocks
    device: DeviceLock
    is_allowed: Callable[[str], bool]
    is_default: bool  # whether the model is `--model`
    is_first: bool  # whether this is the server's first load
