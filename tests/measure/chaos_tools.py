"""An assistant's calls through kills, counted at a real MCP server. The model is scripted, so that each turn calls."""

import asyncio
import itertools
import random
import time
from collections import Counter

from tests.support.servers import MeasuredServer
from tests.support.shop import ANSWER, Shop, calling, shop_settings, token
from warmchat.assistants.toolbox import UNKNOWN_OUTCOME
from warmchat.client import connect

CLIENTS, KILLS, CALL_SECONDS = 4, 15, 0.1


async def talk(url, name, is_over):
    """Returns how many replies had other text than they should, and how many there were."""
    wrong = 0
    async with connect(url, name, token=token(name, "*")) as chat:
        for number in itertools.takewhile(lambda _: not is_over.is_set(), itertools.count()):
            asking = calling(("ship", f"{name} {number}"), ("find_order", f"{name} {number}"), text="Wait.")
            reply = await chat.send(asking, parent="root", options={"assistant": "support"})
            wrong += "".join([text async for text in reply]) != f"Wait.\n\n{ANSWER}"
    return wrong, number + 1


async def run(folder, redis):
    rng, is_over, started = random.Random(0), asyncio.Event(), time.monotonic()
    async with Shop(seconds=CALL_SECONDS).running() as shop:
        settings = shop_settings(folder, shop) | ({"redis_url": redis.url, "lease": "1s"} if redis else {})
        flags = [part for name, value in settings.items() for part in (f"--{name}", value)]
        with MeasuredServer(folder, *flags, module="tests.support.shop") as server:
            names = [f"user{number}" for number in range(CLIENTS)]
            talking = asyncio.gather(*(talk(server.url, name, is_over) for name in names))
            for _ in range(KILLS):
                earlier = len(shop.calls)
                while len(shop.calls) < earlier + 4 * CLIENTS and not talking.done():
                    await asyncio.sleep(0.01)
                await asyncio.sleep(rng.uniform(0, 3 * CALL_SECONDS))
                server.kill()
                await asyncio.to_thread(server.start)
            is_over.set()
            wrong, turns = map(sum, zip(*await talking, strict=True))
            results = []
            for name in names:
                async with connect(server.url, name, token=token(name, "*")) as chat:
                    results += [each["content"] for each in chat.messages.values() if each["role"] == "tool"]
    counts = Counter(shop.orders)
    repeats = Counter(tool for (tool, _), count in counts.items() for _ in range(count - 1))
    reported = [each.removeprefix("Shipped ")[:-1] for each in results if each.startswith("Shipped")]
    invented = sum(("ship", order) not in counts for order in reported)
    print(
        f"Tools: {turns} turns and {KILLS} kills; {repeats['ship']} unsafe calls repeated, "
        f"{repeats['find_order']} read-only ones repeated, {results.count(UNKNOWN_OUTCOME.text)} unknown outcomes; "
        f"{wrong} wrong replies, {2 * turns - len(results)} results missing; {time.monotonic() - started:.0f} s"
    )
    return repeats["ship"] + invented + wrong + abs(2 * turns - len(results))
