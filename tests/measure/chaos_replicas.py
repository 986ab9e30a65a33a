"""Three replicas behind HAProxy, with one Redis and one cache folder, are killed, paused and restarted under load."""

import asyncio
import signal
import statistics
import time
from contextlib import ExitStack

import psutil

from tests.measure.talkers import Talkers
from tests.support.haproxy import HaProxy
from tests.support.models import SMALL_MODEL
from tests.support.servers import MeasuredServer

REPLICAS, CLIENTS = 3, 6
FAULTS = ["kill", "pause", "kill", "redis", "roll", "kill", "pause", "kill", "redis", "pause", "kill", "roll"]
PAUSE_SECONDS, OUTAGE_SECONDS = 9, 6  # both longer than the lease
IDLE_SECONDS = 3
LONGEST_SECONDS = 900


def busiest(replicas):
    def sockets(replica):
        links = psutil.Process(replica.process.pid).net_connections()
        return sum(link.laddr.port == replica.port and link.status == psutil.CONN_ESTABLISHED for link in links)

    return max(replicas, key=sockets)


class Faults:
    def __init__(self, replicas, redis, talkers):
        self._replicas, self._redis, self._talkers = replicas, redis, talkers
        self.silences = {}  # by kind of fault, the longest that any client heard nothing after each

    async def kill(self):
        victim, struck = busiest(self._replicas), time.monotonic()
        victim.kill()
        await self._note("kill -9", struck)
        await self._start(victim)

    async def pause(self):
        victim, struck = busiest(self._replicas), time.monotonic()
        victim.process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(PAUSE_SECONDS)
        victim.process.send_signal(signal.SIGCONT)
        await self._note(f"SIGSTOP for {PAUSE_SECONDS} s", struck)

    async def roll(self):
        for replica in self._replicas:
            struck = time.monotonic()
            replica.process.terminate()
            assert await asyncio.to_thread(replica.process.wait) == 0
            await self._note("SIGTERM", struck)
            await self._start(replica)

    async def redis(self):
        self._redis.kill()
        await asyncio.sleep(OUTAGE_SECONDS)
        back = time.monotonic()
        await asyncio.to_thread(self._redis.start)
        await self._note(f"Redis's return after {OUTAGE_SECONDS} s", back)

    async def _start(self, replica):
        await asyncio.to_thread(replica.start)
        await asyncio.sleep(IDLE_SECONDS)

    async def _note(self, kind, struck):
        await asyncio.sleep(0.5)  # pieces that were already on their way
        await self._talkers.all_have_spoken()
        self.silences.setdefault(kind, []).append(self._talkers.longest_silence(struck, time.monotonic()))


async def run(folder, redis):
    flags = ["--model", SMALL_MODEL, "--device", "cpu", "--threads", 1, "--redis-url", redis.url]
    talkers, started, replicas = Talkers(CLIENTS), time.monotonic(), []
    with ExitStack() as running:
        for number in range(REPLICAS):
            (own := folder / str(number)).mkdir()
            replicas.append(running.enter_context(MeasuredServer(own, *flags, "--cache-dir", folder / "cache")))
        front = running.enter_context(HaProxy(folder, [replica.port for replica in replicas]))
        faults = Faults(replicas, redis, talkers)
        async with asyncio.timeout(LONGEST_SECONDS), talkers.talking(front.url):
            for fault in FAULTS:
                await asyncio.sleep(IDLE_SECONDS)
                await getattr(faults, fault)()
        wrong = await talkers.wrong_characters(front)
    logs = "".join(replica.log.read_text() for replica in replicas)
    for kind, silences in faults.silences.items():
        middle, most = statistics.median(silences), max(silences)
        print(f"{len(silences)} times {kind}: the longest silence was {middle:.1f} s, and at most {most:.1f} s")
    print(
        f"Replicas: {talkers.summary(wrong)}; {logs.count('A reply is carried on')} carried on; "
        f"{talkers.warm_share():.0%} of follow-ups warm; {logs.count('Traceback')} tracebacks; "
        f"{time.monotonic() - started:.0f} s"
    )
    return wrong + logs.count("Traceback")
