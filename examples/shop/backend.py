"""A bicycle shop's backend. It serves the page, signs its tokens, and has two tools for warmchat to call."""

import os
import secrets
import time
from pathlib import Path

import jwt
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response

ORDERS = {
    "ann": {"1001": "A bell, for 12 euros. It was delivered.", "1002": "A saddle, for 60 euros. It ships Friday."}
}
shop = MCPServer("shop", log_level="WARNING")


@shop.custom_route("/", ["GET"])
async def page(request: Request) -> Response:
    return FileResponse(Path(__file__).with_name("index.html"))


@shop.custom_route("/token", ["POST"])
async def sign_in(request: Request) -> Response:
    claims = {"sub": "ann", "assistant": "support", "exp": time.time() + 900}  # take `sub` from your own sign-in
    token = jwt.encode(claims, os.environ["WARMCHAT_JWT_SECRET"])
    return JSONResponse({"token": token, "server": os.environ["CHAT_URL"]})


def orders_with(order: str, context: Context) -> dict[str, str]:
    """The identity comes from warmchat and never from the model, so nobody can ask for another's order."""
    call = context.request_context
    if not secrets.compare_digest(call.request.headers.get("authorization", ""), f"Bearer {os.environ['SHOP_TOKEN']}"):
        raise ToolError("only the chat server may call this")
    if order not in (orders := ORDERS.get(call.meta["warmchat/identity"], {})):
        raise ToolError(f"this customer's orders are: {', '.join(orders) or 'none'}")
    return orders


@shop.tool(annotations=ToolAnnotations(read_only_hint=True))
async def find_order(order: str, context: Context) -> str:
    """Look up an order by its number."""
    return orders_with(order, context)[order]


@shop.tool(annotations=ToolAnnotations(idempotent_hint=True))
async def refund(order: str, context: Context) -> str:
    """Refund an order, given its number."""
    orders_with(order, context)[order] = f"Order {order} has been refunded."
    return f"Order {order} has been refunded."


if __name__ == "__main__":
    shop.run("streamable-http", port=int(os.environ["SHOP_PORT"]))
