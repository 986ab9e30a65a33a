"""A connection to one MCP server over streamable HTTP. It is opened when first needed, and again after a failure."""

import asyncio
import logging
import os
from typing import TYPE_CHECKING

from warmchat.assistant_file import McpServer

if TYPE_CHECKING:
    from mcp import Client

log = logging.getLogger(__name__)

CONNECT_SECONDS = 10.0


class Unreachable(Exception):
    """No request was sent. The message has no secret, and no text of the other server's."""


class McpConnection:
    def __init__(self, server: McpServer) -> None:
        self._server = server
        self._task: asyncio.Task[None] | None = None
        self._opened: asyncio.Future[Client | None] | None = None

    async def client(self) -> "Client":
        if not (self._task and self._opened) or self._task.done():
            self._opened = asyncio.get_running_loop().create_future()
            self._task = asyncio.create_task(self._hold_open(self._opened))
        if not (client := await asyncio.shield(self._opened)):
            raise Unreachable
        return client

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _hold_open(self, opened: "asyncio.Future[Client | None]") -> None:
        """The SDK's contexts must be left by the task that entered them."""
        try:
            import httpx2  # here, as the SDK takes half a second to import and most servers have no tools
            from mcp import Client
            from mcp.client.streamable_http import streamable_http_client

            token = self._server.token_env and os.environ[self._server.token_env]
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            timeout = httpx2.Timeout(None, connect=CONNECT_SECONDS)
            # Without `trust_env`, no proxy that the environment names sees the calls.
            async with httpx2.AsyncClient(headers=headers, timeout=timeout, trust_env=False) as http:
                transport = streamable_http_client(self._server.url, http_client=http, keep_open_on_network_error=True)
                async with (
                    asyncio.timeout(CONNECT_SECONDS) as opening,
                    Client(transport, cache=None, validate_tool_results=False) as client,
                ):
                    opening.reschedule(None)
                    opened.set_result(client)
                    await asyncio.Event().wait()
        except Exception as error:  # the SDK lets its transport's errors through, in groups
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            log.warning("The connection to a tool server failed: %s", type(error).__name__)
        finally:
            if not opened.done():
                opened.set_result(None)
