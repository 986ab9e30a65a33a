"""Real servers on loopback: in this process under uvicorn, or in a process of their own."""

import asyncio
import functools
import math
import os
import socket
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from tests.support.forking import Fork
from tests.support.redis_server import free_port
from warmchat.api.socket_protocol import SocketProtocol
from warmchat.app import build_app
from warmchat.store.interface import SessionKey

REPOSITORY = Path(__file__).parents[2]
PATIENCE = 60


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.005)


async def scrape(server):
    """Each sample by its name, less the prefix, and its labels' values. The default model's name is left out."""
    families = text_string_to_metric_families((await server.http.get("/metrics")).raise_for_status().text)
    samples = [sample for family in families for sample in family.samples if sample.name.startswith("warmchat_")]
    default = ("model", server.backend.settings.model)

    def name_of(sample):
        values = (value for label, value in sample.labels.items() if (label, value) != default)
        return " ".join([sample.name.removeprefix("warmchat_"), *values])

    return {name_of(each): each.value for each in samples}


class Server:
    def __init__(self, port, backend, runner):
        self.port, self.url, self.backend, self.runner = port, f"ws://127.0.0.1:{port}", backend, runner
        self.http = httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False, verify=False)

    @property
    def generator(self):
        """The default model's."""
        return self.backend.first_model.service

    @property
    def cache(self):
        return self.generator.model.cache

    @property
    def sequences(self):
        return self.generator.engine._core.scheduler.running[:]

    async def stored(self, session, owner="default"):
        return await self.backend.services.store.load(SessionKey(owner, session))


@asynccontextmanager
async def running_server(settings, runner, load=None):
    app = build_app(settings, load or runner.load)
    config = uvicorn.Config(
        app,
        lifespan="off",
        log_config=None,
        ws=SocketProtocol,
        ws_max_size=settings.max_frame,
        timeout_graceful_shutdown=1,
    )
    web = uvicorn.Server(config)
    listener = socket.create_server(("127.0.0.1", settings.port))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    async with app.router.lifespan_context(app):
        serving = asyncio.create_task(web._serve([listener]))  # `serve` would take over pytest's signal handlers
        server = Server(listener.getsockname()[1], app.state.backend, runner)
        try:
            await until(lambda: web.started)
            if not load:
                await server.backend.loading
            yield server
        finally:
            await server.http.aclose()
            web.should_exit = True
            await serving


class ServerProcess:
    """`warmchat serve`, or the parrot's server, which can be killed and started again on the same port.

    It is forked with torch already imported. Its first `fresh_starts` are new processes, as a user's are.
    """

    def __init__(self, folder, *flags, module="warmchat", fresh_starts=0):
        self.port, self.log = free_port(), folder / "server.log"
        self.url, self.http_url = f"ws://127.0.0.1:{self.port}", f"http://127.0.0.1:{self.port}"
        own = ["--port", str(self.port), "--data-dir", str(folder / "data"), "--cache-dir", str(folder / "cache")]
        self._module, self._arguments = module, ["serve", *own, *map(str, flags)]
        self._fresh_starts, self.process = fresh_starts, None

    def start(self, patience=300):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("WARMCHAT_")}
        with self.log.open("ab") as log:
            earlier = log.tell()
            self._fresh_starts -= 1
            if self._fresh_starts < 0:
                self.process = Fork(self._module, self._arguments, self.log, environment)
            else:
                command = [sys.executable, "-m", self._module, *self._arguments]
                self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=REPOSITORY, env=environment)
        deadline = time.monotonic() + patience
        while b"is ready at" not in self.log.read_bytes()[earlier:] and self.process.poll() is None:
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.02)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        assert self.process.poll() is None, self.log.read_text()
        return self

    def __exit__(self, *_):
        self.kill()


# For measurements, as a fork would hide the time and the memory that imports take.
MeasuredServer = functools.partial(ServerProcess, fresh_starts=math.inf)
