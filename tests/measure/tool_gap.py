"""From a tool's result to the model's next step: `python -m tests.measure.tool_gap [MODEL]`, on each store."""

import asyncio
import itertools
import secrets
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from tests.support.redis_server import RedisServer
from tests.support.servers import running_server
from tests.support.shop import SECRET, Shop, token, write_assistants
from warmchat.assistants.toolbox import Toolbox
from warmchat.client import connect
from warmchat.engine.core import EngineCore
from warmchat.serving.load.loading import load_model
from warmchat.settings import Settings

MODEL, TURNS = "ibm-granite/granite-4.0-350m", 15
OPTIONS = {"assistant": "support", "temperature": 0, "max_tokens": 80, "template_args": {"enable_thinking": False}}


async def measure(folder, model, **store):
    """Returns each gap in ms, each following prefill's tokens, and how many of those had been computed before."""
    results, gaps, prefills, again = [], [], [], []
    call, run = Toolbox.call, EngineCore._run

    async def timed_call(*arguments):
        result = await call(*arguments)
        results.append(time.perf_counter())
        return result

    def timed_run(*arguments):
        if results:
            gaps.append(1000 * (time.perf_counter() - results[-1]))
            results.clear()
        return run(*arguments)

    with patch.object(Toolbox, "call", timed_call), patch.object(EngineCore, "_run", timed_run):
        async with Shop().running() as shop:
            own = {"model": model, "port": 0, "data_dir": folder, "assistants": write_assistants(folder, shop)}
            async with running_server(Settings(jwt_secret=SECRET, **own, **store), None, load_model) as server:
                await server.backend.loading
                stranger = token(secrets.token_hex(), "*")  # so that no earlier run's KV is found on disk
                for number in range(TURNS):
                    async with connect(server.url, token=stranger) as chat:
                        reply = await chat.send(
                            f"Use find_order to see where order {100 + number} is.", options=OPTIONS
                        )
                        await reply.result()
                        steps = [each["usage"] for each in chat.messages.values() if "usage" in each]
                    for earlier, later in itertools.pairwise(steps):
                        prefills.append(later["prompt_tokens"] - later["cached_tokens"])
                        again.append(earlier["prompt_tokens"] + earlier["completion_tokens"] - later["cached_tokens"])
    return gaps, prefills, again


def main(model=MODEL):
    with tempfile.TemporaryDirectory() as name:
        redis = RedisServer(folder := Path(name), "everysec")
        try:
            for label, store in (("SQLite", {}), ("Redis", {"redis_url": redis.url})):
                gaps, prefills, again = asyncio.run(measure(folder, model, **store))
                print(
                    f"{label}: {len(gaps)} results; median {statistics.median(gaps):.1f} ms, longest {max(gaps):.1f}; "
                    f"{statistics.median(prefills):.0f} tokens prefilled, at most {max(again)} of them from the call"
                )
        finally:
            redis.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
