import asyncio

import pytest

from tests.support.proxy import Proxy
from tests.support.servers import until
from warmchat.client import ChatError, connect


async def test_load_reports_progress_and_outlasts_a_reconnect(start_flock):
    server, statuses = await start_flock(), []
    gate = server.flock.hold_back("birds/b")
    async with Proxy(server.port) as proxy, connect(proxy.url, on_status=statuses.append) as chat:
        loading = asyncio.create_task(chat.load("birds/b"))
        await until(lambda: statuses)
        proxy.cut()
        await until(lambda: proxy.connections == 2)
        gate.set()
        await loading
        assert [choice["loaded"] for choice in chat.models] == [True, True] and server.flock.loads["birds/b"] == 1
        await chat.load("birds/b")
        await (await chat.send("who", options={"model": "birds/b"})).result()
        assert (chat.model, chat.model_at(), chat.model_at("root")) == ("birds/a", "birds/b", "birds/a")
        for name, code in (("birds/broken", "model_unavailable"), ("cats/a", "invalid")):
            with pytest.raises(ChatError) as raised:
                await chat.load(name)
            assert raised.value.code == code


async def test_abort_stops_a_turn_that_waits_for_its_model(start_flock):
    server, abort = await start_flock(), asyncio.Event()
    gate = server.flock.hold_back("birds/b")
    async with connect(server.url, on_status=lambda _: abort.set()) as chat:
        with pytest.raises(ChatError) as raised:
            await chat.send("who", options={"model": "birds/b"}, abort=abort)
        assert raised.value.code == "cancelled" and not chat.messages
    gate.set()
