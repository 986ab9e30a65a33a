"""The signing keys of a hosted sign-in service, which `--jwks-url` names."""

import asyncio
import json
import logging
from urllib.parse import urlsplit

import jwt

from warmchat.errors import StartupError
from warmchat.hosts import is_loopback

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 5
COOLDOWN_SECONDS = 10  # between fetches for a key that is not in the set, which any stranger's token can name


class KeysUnavailable(Exception):
    def __init__(self) -> None:
        super().__init__("the sign-in service's keys cannot be fetched: try again")


class KeySet:
    def __init__(self, url: str) -> None:
        address = urlsplit(url)
        if not (address.scheme == "https" or (address.scheme == "http" and is_loopback(address.hostname or ""))):
            raise StartupError("--jwks-url: expected an https:// address, as whoever can change the keys can sign in")
        self._client = jwt.PyJWKClient(url, timeout=TIMEOUT_SECONDS, cooldown_duration=COOLDOWN_SECONDS)
        self._lock = asyncio.Lock()  # so that a slow service holds one thread, and not one for each client

    async def key_for(self, token: str) -> jwt.PyJWK:
        """Raises `KeysUnavailable`, or PyJWT's error for a token that names no key of the set."""
        try:
            async with asyncio.timeout(2 * TIMEOUT_SECONDS), self._lock:
                key = await asyncio.to_thread(self._client.get_signing_key_from_jwt, token)
        except (jwt.PyJWKClientConnectionError, jwt.PyJWKSetError, json.JSONDecodeError, TimeoutError) as error:
            log.warning("The keys at --jwks-url cannot be fetched: %s", type(error).__name__)
            raise KeysUnavailable from None
        if key.key_type == "oct":
            raise jwt.InvalidKeyError("a published secret lets anyone sign")
        return key
