"""Opens a chat, and runs its frame reader task until the chat is closed."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from warmchat.client.chat import Chat
from warmchat.client.errors import ChatError
from warmchat.client.link import Link, TokenSource
from warmchat.client.tool_steps import ToolListener
from warmchat.protocol.codecs import JSON, MSGPACK
from warmchat.protocol.frames import ID_RULE, is_id


@asynccontextmanager
async def connect(
    url: str = "ws://127.0.0.1:8000",
    session: str | None = None,
    *,
    token: TokenSource = None,
    msgpack: bool = False,
    retry_for: float = 120.0,
    on_status: Callable[[dict[str, Any]], None] | None = None,
    on_tool: ToolListener | None = None,
) -> AsyncIterator[Chat]:
    """Open a session, a new one by default.

    `token` may be an async function, which is called again at each reconnect. Once the first connection has succeeded,
    an unreachable server is retried for up to `retry_for` seconds. `on_status` is called with each `status` frame.
    `on_tool` is called with each new status of a tool that the server runs. It may be async, and may await this chat.
    """
    session = secrets.token_hex(8) if session is None else session
    if not is_id(session):
        raise ChatError("invalid", f"a session id is {ID_RULE}", field="session")
    codec = MSGPACK if msgpack else JSON
    chat = Chat(session, Link(url, session, token, codec, retry_for), codec, retry_for, on_status, on_tool)
    reader = asyncio.create_task(chat._read())
    try:
        await chat._ready.wait()
        chat._raise_if_failed()
        yield chat
    finally:
        reader.cancel()
        await asyncio.wait([reader])
