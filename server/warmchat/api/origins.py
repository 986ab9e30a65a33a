"""Refuses requests from web pages of other origins, and says how to allow them."""

import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp

from warmchat.api.warn_once import WarnOnce
from warmchat.bundled import EXTENSION_ORIGIN
from warmchat.hosts import is_loopback, normalised_origin
from warmchat.settings import Settings

LONGEST_VALUE = 300
CLOSE_REASON_BYTES = 123
# Only a value like these is offered as a flag's, so that the advice is safe to paste into a shell.
PLAIN_ORIGIN = re.compile(r"null|[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:\d+)?")
PLAIN_HOST = re.compile(r"[a-z0-9_][a-z0-9._-]*|\[[0-9a-f:]+\]")


@dataclass(frozen=True, slots=True)
class Foreign:
    """Why a request is refused."""

    header: str
    value: str
    flag: str  # that would let it in, with its value; empty if none would

    @property
    def message(self) -> str:
        if not self.flag:
            return f"the {self.header} {self.value!a} is not allowed, and is not a valid one"
        caution = ", though any web page can then connect" if self.value == "null" else ""
        return f"the {self.header} {self.value} is not allowed: start the server with {self.flag}{caution}"

    @property
    def close_reason(self) -> str:
        forms = self.message, f"this {self.header} needs {self.flag}", f"this {self.header} is not allowed"
        return next(form for form in forms if len(form) <= CLOSE_REASON_BYTES and not form.endswith(" "))


def _foreign(header: str, seen: str, allowed: str, plain: re.Pattern[str]) -> Foreign:
    is_plain = len(seen) <= LONGEST_VALUE and seen.isascii() and seen.isprintable() and plain.fullmatch(allowed)
    value = f"'{allowed}'" if "[" in allowed else allowed
    return Foreign(header, seen[:LONGEST_VALUE], f"--allow-{header.lower()} {value}" if is_plain else "")


def _host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


class OriginCheck:
    def __init__(self, settings: Settings, *, has_auth: bool) -> None:
        self.allowed = [EXTENSION_ORIGIN, *settings.allow_origin]
        self._checks_host = not has_auth and is_loopback(settings.host)
        self._hosts = set(map(_host_name, settings.allow_host))
        self._warnings = WarnOnce()

    def refusal(self, headers: Headers) -> Foreign | None:
        """The first refusal of each origin or host is logged."""
        if foreign := self._find(headers.get("host", "").lower(), headers.get("origin")):
            self._warnings.warn("A request from another site is refused", reason=foreign.message)
        return foreign

    def _find(self, host: str, origin: str | None) -> Foreign | None:
        # DNS rebinding: a page can point its own domain at 127.0.0.1. Its Origin then matches its Host.
        if self._checks_host and not is_loopback(name := _host_name(host)) and name not in self._hosts:
            return _foreign("Host", host, f"[{name}]" if ":" in name else name, PLAIN_HOST)
        if origin is None or "*" in self.allowed:
            return None
        if origin.lower() in (f"http://{host}", f"https://{host}") or normalised_origin(origin) in self.allowed:
            return None
        return _foreign("Origin", origin, normalised_origin(origin), PLAIN_ORIGIN)


class Cors(CORSMiddleware):
    """A browser that is refused in its preflight sends nothing more, so that refusal must explain itself too."""

    def __init__(self, app: ASGIApp, check: OriginCheck) -> None:
        super().__init__(
            app,
            allow_origins=check.allowed,
            allow_methods=["GET", "HEAD", "POST", "PATCH", "DELETE"],
            allow_headers=["*"],  # OpenAI's SDK sends many of its own
            allow_private_network=True,
        )
        self._check = check

    def preflight_response(self, request_headers: Headers) -> Response:
        response = super().preflight_response(request_headers)
        if response.status_code != 200 and (foreign := self._check.refusal(request_headers)):
            return PlainTextResponse(foreign.message, 403, {"Vary": "Origin", "X-Content-Type-Options": "nosniff"})
        return response
