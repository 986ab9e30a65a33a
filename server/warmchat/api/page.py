"""Serves the chat page. It is the same for everyone, so it needs no token."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from warmchat.bundled import MISSING

POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; base-uri 'none'; "
    "img-src 'self' data:; "  # the images in messages are data URLs
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
HEADERS = {
    "Content-Security-Policy": POLICY,
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # otherwise the browser would look up a link's host before anyone clicks it
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class Assets(StaticFiles):
    """Their names hold a hash of their content, so they never change."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(HEADERS | {"Cache-Control": "max-age=31536000, immutable"})
        if path.endswith(".js"):  # Windows may have it registered as plain text
            response.headers["Content-Type"] = "text/javascript; charset=utf-8"
        return response


def page_routes(folder: Path) -> list[BaseRoute]:
    built = (folder / "index.html").exists()

    async def index(request: Request) -> Response:
        if built:
            return FileResponse(folder / "index.html", headers=HEADERS)
        return PlainTextResponse(f"{MISSING}. The server itself works: try `warmchat chat`.\n", 404, HEADERS)

    routes: list[BaseRoute] = [Route("/", index)]
    if built:
        routes.append(Mount("/assets", Assets(directory=folder / "assets")))
    return routes
