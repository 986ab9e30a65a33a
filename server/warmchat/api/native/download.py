"""A JSON response that is encoded as its client reads it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from warmchat.api.http import STALLED_SECONDS


class Download(StreamingResponse):
    def __init__(self, pieces: AsyncIterator[bytes], cleanup: AsyncExitStack) -> None:
        """`cleanup` is closed when the response ends, however it does."""
        super().__init__(pieces, media_type="application/json")
        self._cleanup = cleanup

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._cleanup:
            with suppress(TimeoutError):
                await super().__call__(scope, receive, lambda message: asyncio.wait_for(send(message), STALLED_SECONDS))
