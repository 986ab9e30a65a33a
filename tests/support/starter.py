"""What the `start_server` fixture gives a test."""

import logging
from contextlib import AsyncExitStack, asynccontextmanager

from tests.support.parrot import Parrot
from tests.support.servers import running_server
from warmchat.settings import Settings


@asynccontextmanager
async def server_starter(tmp_path, caplog):
    """Starts parrot servers, each with a `stop`. A traceback in the log fails the test, unless it was scripted."""
    async with AsyncExitStack() as servers:

        async def start(runner=None, load=None, delay=0.0, **changes):
            # Off unless a test asks for them, as they would blur its counts of reused tokens.
            plain = {"no_read_ahead": True, "disk_cache": 0, "kv_memory": "16MB"}
            given = Settings(
                **{"port": 0, "data_dir": tmp_path / "data", "cache_dir": tmp_path / "cache", **plain, **changes}
            )
            own = await servers.enter_async_context(AsyncExitStack())
            server = await own.enter_async_context(running_server(given, runner or Parrot(delay), load))
            server.stop = own.aclose
            return server

        yield start
    records = [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR and record.exc_info]
    assert not [record.exc_info for record in records if "scripted" not in str(record.exc_info[1])]
