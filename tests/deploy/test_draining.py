import asyncio

import pytest

from tests.support import servers
from tests.support.servers import until
from tests.support.wire import Wire
from warmchat.ray_serve.draining import Drainable

BODY = {"messages": [{"role": "user", "content": "say whole"}]}


@pytest.fixture
def start_drainable(start_server, monkeypatch):
    async def start(grace):
        drainables, configure = [], servers.uvicorn.Config

        def wrapping(app, **options):
            drainables.append(Drainable(app, grace))
            return configure(drainables[0], **options)

        monkeypatch.setattr(servers.uvicorn, "Config", wrapping)
        return await start_server(), drainables[0]

    return start


async def test_open_and_late_sockets_are_told_to_reconnect(start_drainable):
    server, app = await start_drainable(grace=600)
    early = await Wire.open(server)
    app.drain()
    late = await Wire.connect(server, binary=True)
    assert late.binary and (await early.closed()).code == (await late.closed()).code == 1012


@pytest.mark.parametrize(("grace", "status"), [(600, 200), (0, 503)])
async def test_a_request_may_finish_only_within_the_grace(start_drainable, grace, status):
    server, app = await start_drainable(grace)
    server.runner.pause_at = 1
    request = asyncio.create_task(server.http.post("/v1/chat/completions", json=BODY, timeout=60))
    try:
        await until(lambda: server.runner.paused)
        app.drain()
        await asyncio.wait([request], timeout=0.1 if grace else None)
    finally:
        server.runner.pause_at = None
    assert (await request).status_code == status
