"""An assistant's tools: lists them from its MCP servers, and calls them."""

import asyncio
import json
import logging
import time
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from warmchat.assistant_file import Assistant
from warmchat.assistants.mcp_connection import CONNECT_SECONDS, McpConnection, Unreachable
from warmchat.protocol.codecs import whole_characters
from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import Call
from warmchat.protocol.options import Options

log = logging.getLogger(__name__)

LIST_SECONDS, RETRY_SECONDS = 60.0, 2.0  # how long a list of tools is used; and one that lacks a server's


class Result(NamedTuple):
    status: Literal["done", "failed", "declined"]
    text: str  # what the model is told


UNREACHABLE = Result("failed", "Error: the tool could not be reached, so nothing was done.")
UNKNOWN_OUTCOME = Result("failed", "Error: no answer came from the tool. It is unknown whether it took effect.")
NO_SUCH_TOOL = Result("failed", "Error: there is no such tool.")
DECLINED = Result("declined", "The user declined this call, so nothing was done.")
NOT_RUN = Result("declined", "The call was not made, so nothing was done.")


@dataclass(frozen=True, slots=True)
class _Tool:
    server: str
    definition: dict[str, Any]  # as the option `tools` has it
    is_repeatable: bool  # it is marked as read-only or idempotent


class Toolbox:
    def __init__(self, name: str, assistant: Assistant) -> None:
        self.assistant, self._labels = assistant, {"assistant": name}
        self._connections = {server: McpConnection(address) for server, address in assistant.mcp.items()}
        self._retired: dict[asyncio.Task[None], McpConnection] = {}
        self._listed: dict[str, list[_Tool]] = {}  # by server; a list outlives its server's failure
        self._tools: dict[str, _Tool] = {}
        self._listing: asyncio.Task[None] | None = None
        self._list_at = 0.0
        self._is_whole = False  # whether `_tools` has every server's

    async def definitions(self) -> list[dict[str, Any]]:
        """In order of name, so that the prompt's prefix stays the same. It waits only for a server's first list."""
        if not (self._listing and not self._listing.done()) and time.monotonic() >= self._list_at:
            self._listing = asyncio.create_task(self._list_all())
        if self._listing and not self._is_whole:
            await asyncio.shield(self._listing)
        return [tool.definition for _, tool in sorted(self._tools.items())]

    def needs_confirmation(self, call: Call) -> bool:
        return call["function"]["name"] in self.assistant.confirm

    def options_after(self, options: Options, steps: int) -> Options:
        """For the reply that follows this many rounds of calls. It draws other noise, and at the cap it must answer."""
        choice = "none" if steps >= self.assistant.max_steps else None
        return options.model_copy(update={"seed": ((options.seed or 0) + 1) % 2**63, "tool_choice": choice})

    def is_repeatable(self, call: Call) -> bool:
        tool = self._tools.get(call["function"]["name"])
        return bool(tool and tool.is_repeatable)

    async def call(self, call: Call, identity: str, key: str) -> Result:
        """Any failure becomes a result. `key` is the same if the call is repeated."""
        name = call["function"]["name"]
        if not (tool := self._tools.get(name)):
            return NO_SUCH_TOOL if self._is_whole else UNREACHABLE
        try:
            arguments = dict(**json.loads(call["function"]["arguments"] or "{}"))
        except (ValueError, TypeError, RecursionError):
            return Result("failed", "Error: the arguments are not a JSON object.")
        connection = self._connections[tool.server]
        try:
            client = await connection.client()
            async with asyncio.timeout(self.assistant.tool_seconds):
                meta: Any = {"warmchat/identity": identity, "warmchat/call": key}
                answer = await client.call_tool(name, arguments, meta=meta)
        except Unreachable:
            return UNREACHABLE
        except Exception as error:  # its message may hold the other server's text
            log.warning("A tool call failed: %s", type(error).__name__, extra=self._labels | {"tool": name})
            self._reconnect(tool.server, connection)
            return UNKNOWN_OUTCOME
        parts = [part.text if part.type == "text" else f"[{part.type}]" for part in answer.content]
        if not parts and answer.structured_content is not None:
            parts = [json.dumps(answer.structured_content, ensure_ascii=False)]
        text, limit = whole_characters("\n".join(parts)), self.assistant.result_characters
        if len(text) > limit:
            text = f"{text[:limit]}\n[{len(text) - limit} more characters were cut.]"
        return Result("failed", f"Error: {text}") if answer.is_error else Result("done", text)

    async def close(self) -> None:
        connections = [*self._connections.values(), *self._retired.values()]
        for task in filter(None, (self._listing, *self._retired)):
            task.cancel()
        await asyncio.gather(*(connection.close() for connection in connections))

    def _reconnect(self, server: str, failed: McpConnection) -> None:
        """The other server may have restarted, and forgotten this connection."""

        async def close_later() -> None:
            await asyncio.sleep(self.assistant.tool_seconds)  # until then, other calls may be using it
            await failed.close()

        if self._connections[server] is failed:
            self._connections[server] = McpConnection(self.assistant.mcp[server])
            self._retired[task := asyncio.create_task(close_later())] = failed
            task.add_done_callback(self._retired.pop)

    async def _list_all(self) -> None:
        await asyncio.gather(*map(self._list, self._connections))
        is_whole = self._is_whole = len(self._listed) == len(self._connections)
        self._list_at = time.monotonic() + (LIST_SECONDS if is_whole else RETRY_SECONDS)
        tools: dict[str, _Tool] = {}
        for tool in (tool for server in self._connections for tool in self._listed.get(server, ())):
            if tools.setdefault(name := tool.definition["function"]["name"], tool) is not tool:
                log.warning("Two servers have a tool named %r, and the first one's is used", name, extra=self._labels)
        if is_whole and (unknown := set(self.assistant.confirm) - tools.keys()):
            # A misspelt name must not let its tool run unconfirmed.
            log.error("No tool is offered, as confirm names %r, which no server has", min(unknown), extra=self._labels)
            tools = {}
        self._tools = tools

    async def _list(self, server: str) -> None:
        connection, tools, cursor = self._connections[server], [], None
        try:
            client = await connection.client()
            async with asyncio.timeout(CONNECT_SECONDS):
                while True:
                    page = await client.list_tools(cursor=cursor)
                    tools += [_described(server, tool) for tool in page.tools]
                    if not (cursor := page.next_cursor):
                        break
            Options.parse({"tools": [tool.definition for tool in tools]})
        except Exception as error:  # the SDK lets its transport's errors through
            cause = str(error) if isinstance(error, Refusal) else type(error).__name__
            log.warning("The tools of %s could not be listed: %s", server, cause, extra=self._labels)
            self._reconnect(server, connection)
        else:
            self._listed[server] = tools


def _described(server: str, tool: Any) -> _Tool:
    function = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
    is_repeatable = bool(tool.annotations and (tool.annotations.read_only_hint or tool.annotations.idempotent_hint))
    return _Tool(server, {"type": "function", "function": function}, is_repeatable)
