"""Sends a workload's requests to one server, each at its time, whether or not the earlier ones have been answered."""

import asyncio
import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from warmchat.bench.targets import BenchError, Peer, Timed
from warmchat.bench.trace.workload import Request, Workload

TAIL = 99  # the percentile


def percentile(values: Sequence[float], percent: int) -> float | None:
    """By nearest rank, so it is one of the values."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1] if values else None


@dataclass(slots=True)
class Replay:
    rate: float
    replies: list[Timed] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    was_too_slow: bool = False  # so it was given up

    @property
    def held(self) -> bool:
        return not self.was_too_slow and not self.failures

    def first_tokens_ms(self) -> list[float]:
        return [reply.first_token_ms() for reply in self.replies]

    def gaps_ms(self) -> list[float]:
        """Between one piece of a reply's text and the next."""
        return [1000 * (b - a) for reply in self.replies for a, b in itertools.pairwise(reply.arrivals)]


class _TooSlow(Exception):
    pass


async def replay(server: Peer, workload: Workload, rate: float, limit: float | None = None) -> Replay:
    """With a `limit` in seconds, stop as soon as the first token's 99th percentile is sure to exceed it."""
    result, count = Replay(rate), len(workload.requests)
    may_be_late = count - math.ceil(count * TAIL / 100)

    async def send(request: Request, timed: Timed) -> None:
        try:
            await server.continue_text(workload.prompt(request), request.reply_tokens, timed)
        except BenchError as error:
            result.failures.append(str(error))
        else:
            result.replies.append(timed)

    async def watch(sending: asyncio.Task[None], timed: Timed, seconds: float) -> None:
        nonlocal may_be_late
        await asyncio.wait([sending], timeout=timed.sent + seconds - time.perf_counter())
        if not timed.arrivals or timed.arrivals[0] - timed.sent > seconds:
            may_be_late -= 1
            if may_be_late < 0:
                raise _TooSlow

    started = time.perf_counter()
    try:
        async with asyncio.TaskGroup() as tasks:
            for request in workload.requests:
                # Timed from when it is due, so that a client that falls behind cannot flatter the server.
                timed = Timed(sent=started + request.arrival / rate)
                await asyncio.sleep(timed.sent - time.perf_counter())
                sending = tasks.create_task(send(request, timed))
                if limit:
                    tasks.create_task(watch(sending, timed, limit))
    except* _TooSlow:
        result.was_too_slow = True
    return result
