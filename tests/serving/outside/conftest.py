import asyncio
from contextlib import AsyncExitStack

import pytest

from tests.support import llama_cpp
from tests.support.gguf_files import save_tiny_gguf
from tests.support.relay import Relay
from warmchat.errors import StartupError
from warmchat.serving.outside import loading, text_process


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory):
    """Its random weights write any bytes, so characters are split between tokens, and many are not valid."""
    llama_cpp.require()
    save_tiny_gguf(path := tmp_path_factory.mktemp("engine") / "files/tiny.gguf")
    return path


@pytest.fixture
async def start_engine(tiny_gguf):
    """Starts a real llama-server, with a `relay` in front of it."""
    async with AsyncExitStack() as stack:

        async def start(*flags, slots=2, cache_ram=0):
            sizes = "--ctx-size", 1024 * slots, "--parallel", slots, "--cache-ram", cache_ram
            engine = llama_cpp.ServerProcess(tiny_gguf, *sizes, "--cache-type-k", "f32", "--flash-attn", "off", *flags)
            await asyncio.to_thread(engine.start)
            stack.callback(engine.kill)
            engine.relay = await stack.enter_async_context(Relay(engine.port))
            return engine

        yield start


@pytest.fixture
async def engine(start_engine):
    return await start_engine()


@pytest.fixture
def start_over(start_engine, start_server, tiny_gguf, monkeypatch):
    """Starts a server over engines or URLs. It reads the tokenizer in this process, which saves importing torch."""
    monkeypatch.setattr(loading, "_read_text", lambda given: text_process.read(given.model, None, given.chat_template))

    async def start(*engines, **changes):
        urls = [each if isinstance(each, str) else each.relay.http_url for each in engines]
        given = {"engine": urls, "model": str(tiny_gguf), "disk_cache": None, "kv_memory": None}
        server = await start_server(
            load=lambda settings, progress, _: loading.load_outside_model(settings, progress), **given | changes
        )
        try:
            await server.backend.loading
        except StartupError:
            await server.stop()
            raise
        return server

    return start
