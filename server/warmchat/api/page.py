"""Serves the chat page and the JavaScript client. They are the same for everyone, so they need no token."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from warmchat.bundled import MISSING

POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; font-src 'self'; connect-src 'self'; base-uri 'none'; "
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
SCRIPT = "text/javascript; charset=utf-8"  # Windows may have `.js` registered as plain text


class Assets(StaticFiles):
    """Their names hold a hash of their content, so they never change."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(HEADERS | {"Cache-Control": "max-age=31536000, immutable"})
        if path.endswith(".js"):
            response.headers["Content-Type"] = SCRIPT
        return response


def page_routes(folder: Path) -> list[BaseRoute]:
    built = (folder / "index.html").exists()

    def missing() -> Response:
        return PlainTextResponse(f"{MISSING}. The server itself works: try `warmchat chat`.\n", 404, HEADERS)

    async def index(request: Request) -> Response:
        return FileResponse(folder / "index.html", headers=HEADERS) if built else missing()

    async def client(request: Request) -> Response:
        # Any page may load it. One that --allow-origin does not name is then told so by its socket.
        headers = HEADERS | {"Access-Control-Allow-Origin": "*"}
        return FileResponse(folder / "client.js", headers=headers, media_type=SCRIPT) if built else missing()

    routes: list[BaseRoute] = [Route("/", index), Route("/client.js", client)]
    if built:
        routes.append(Mount("/assets", Assets(directory=folder / "assets")))
    return routes
