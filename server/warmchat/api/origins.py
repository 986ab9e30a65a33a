"""Refuses requests from web pages of other origins."""

from urllib.parse import urlsplit

from starlette.requests import HTTPConnection

from warmchat.bundled import EXTENSION_ORIGIN
from warmchat.hosts import is_loopback
from warmchat.settings import Settings


def allowed_origins(settings: Settings) -> list[str]:
    return [EXTENSION_ORIGIN, *settings.allow_origin]


def _host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def foreign_reason(connection: HTTPConnection, settings: Settings, *, has_auth: bool) -> str | None:
    """Why this request is refused, or None. The reason fits in a close frame and echoes nothing from the request."""
    host = connection.headers.get("host", "").lower()
    # DNS rebinding: a page can point its own domain at 127.0.0.1. Its Origin then matches the Host, so check the Host.
    if not has_auth and is_loopback(settings.host):
        name = _host_name(host)
        if not is_loopback(name) and name not in map(_host_name, settings.allow_host):
            return "this Host is not allowed: start the server with --allow-host"
    origin = connection.headers.get("origin")
    if origin is None or "*" in settings.allow_origin:
        return None
    if origin.lower() in (*allowed_origins(settings), f"http://{host}", f"https://{host}"):
        return None
    return "this Origin is not allowed: start the server with --allow-origin"
