"""A real MCP server with a shop's tools, and a parrot that can call them. As a module, it is that parrot's server."""

import asyncio
import json
import socket
import time
from contextlib import asynccontextmanager

import jwt
import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

from tests.support.chat_templates import TEMPLATES
from tests.support.parrot import Parrot, serve_from_arguments
from tests.support.servers import until

SECRET = "s" * 32
SYSTEM = "You help the customers of a bicycle shop. The discount code is PEDAL. " * 3
PRIVATE = "warehouse-7"  # in every result of `find_order`
ANSWER = "I have looked."


def token(identity="ann", assistant="support", **claims):
    claims |= {"sub": identity, "exp": time.time() + 600} | ({} if assistant is None else {"assistant": assistant})
    return jwt.encode(claims, SECRET)


def calling(*calls, text=""):
    """The message that makes the clerk write this text and then these calls, each a name and an order."""
    bodies = (json.dumps({"name": name, "arguments": {"order": order}}) for name, order in calls)
    return f"say {text}" + "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


class Clerk(Parrot):
    """It answers a tool's result in a few words, unless the order is `again`: that one it looks up once more."""

    def reply_to(self, request):
        if request.startswith("say "):
            return request[4:]
        return calling(("find_order", "again"))[4:] if "Order again" in request else ANSWER


class Shop:
    def __init__(self, port=0):
        self.calls = []  # the tool, the order and the request's `_meta`
        self.headers = []
        self.is_open = asyncio.Event()  # while it is clear, the order `slow` gets no answer
        self._listener = socket.create_server(("127.0.0.1", port))
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}/mcp"

    @property
    def orders(self):
        return [(name, order) for name, order, _ in self.calls]

    @asynccontextmanager
    async def running(self):
        config = uvicorn.Config(self._app(), log_config=None, timeout_graceful_shutdown=0.1)
        web = uvicorn.Server(config)
        serving = asyncio.create_task(web._serve([self._listener]))  # `serve` would take pytest's signal handlers
        try:
            await until(lambda: web.started)
            yield self
        finally:
            self.is_open.set()
            web.should_exit = True
            await serving

    def _app(self):
        server = MCPServer("shop", log_level="CRITICAL")

        async def note(name, order, context):
            self.calls.append((name, order, dict(context.request_context.meta)))
            self.headers.append(context.request_context.request.headers)
            if order == "slow":
                await self.is_open.wait()

        @server.tool(annotations=ToolAnnotations(read_only_hint=True))
        async def find_order(order: str, context: Context) -> str:
            """Where an order is."""
            await note("find_order", order, context)
            if order == "broken":
                raise ToolError(f"the shelf fell over in {PRIVATE}")
            return "x" * 5000 if order == "long" else f"Order {order} is in {PRIVATE}."

        @server.tool()
        async def refund(order: str, context: Context) -> str:
            """Pay an order back."""
            await note("refund", order, context)
            return f"Refunded {order}."

        @server.tool()
        async def ship(order: str, context: Context) -> str:
            """Send an order."""
            await note("ship", order, context)
            return f"Shipped {order}."

        return server.streamable_http_app()


def write_assistants(folder, shop, extra=""):
    """`extra` is further keys for `support`."""
    mcp = "" if "mcp" in extra else f'mcp = {{ orders = "{shop.url}" }}'
    lines = ["[sales]", 'system = "You sell."', "options = { max_tokens = 7 }", "[support]", f'system = "{SYSTEM}"']
    lines += ["options = { max_tokens = 400 }", 'client_options = ["max_tokens"]', 'confirm = ["refund"]', mcp, extra]
    (path := folder / "assistants.toml").write_text("\n".join(lines))
    return path


def shop_settings(folder, shop, extra=""):
    """For `start_server(Clerk(), **settings)`."""
    path = write_assistants(folder, shop, extra)
    return {"assistants": path, "jwt_secret": SECRET, "chat_template": TEMPLATES["Hermes"]}


if __name__ == "__main__":
    serve_from_arguments(Clerk().load)
