"""Turns a token into an identity."""

import hashlib
import re
from dataclasses import dataclass, replace
from typing import Any

import jwt
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from starlette.requests import HTTPConnection

from warmchat.api.jwks import KeySet
from warmchat.assistant_file import UNRESTRICTED
from warmchat.errors import StartupError
from warmchat.protocol.codecs import whole_characters
from warmchat.settings import Settings, is_loopback

DEFAULT_IDENTITY = "default"
MIN_SECRET_LENGTH = 32


class BadToken(Exception):
    """The message never holds the token."""


@dataclass(frozen=True, slots=True)
class Identity:
    name: str
    expires: float | None = None
    assistant: str | None = None  # that its token is bound to


def bearer_token(connection: HTTPConnection) -> str | None:
    scheme, _, token = connection.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def _digest(key: str) -> bytes:
    """Keys are looked up by digest, so that the lookup's timing reveals nothing about them."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _api_keys(entries: list[str]) -> dict[bytes, str]:
    keys: dict[bytes, str] = {}
    for entry in entries:
        # A trailing `=` is padding if the entry looks like base64. Otherwise the entry is a name whose key is missing.
        bare = "=" not in entry or (re.fullmatch(r"[\w+/-]{22,}={1,2}", entry) and len(entry) % 4 == 0)
        name, key = (DEFAULT_IDENTITY, entry) if bare else entry.split("=", 1)
        if not name or not re.fullmatch(r"[!-~]+", key):
            raise StartupError("--api-key: expected NAME=KEY or KEY, where the key is ASCII with no spaces")
        if keys.setdefault(_digest(key), name) != name:
            raise StartupError(f"--api-key: {name} and {keys[_digest(key)]} have the same key")
    return keys


def _jwt_key(settings: Settings) -> tuple[Any, list[str]] | None:
    """The key, and the only algorithms that fit it."""
    if [settings.jwt_secret, settings.jwt_public_key, settings.jwks_url].count(None) < 2:
        raise StartupError("give either --jwt-secret or --jwt-public-key or --jwks-url, not two of them")
    if settings.jwt_secret is not None:
        if len(settings.jwt_secret) < MIN_SECRET_LENGTH or "-----BEGIN" in settings.jwt_secret:
            raise StartupError(f"--jwt-secret: expected a shared secret of at least {MIN_SECRET_LENGTH} characters")
        return settings.jwt_secret, ["HS256", "HS384", "HS512"]
    if not settings.jwt_public_key:
        if (settings.jwt_audience or settings.jwt_issuer) and settings.jwks_url is None:
            raise StartupError("--jwt-audience and --jwt-issuer need --jwt-secret, --jwt-public-key or --jwks-url")
        return None
    try:
        key = load_pem_public_key(settings.jwt_public_key.expanduser().read_bytes())
    except (OSError, ValueError, UnsupportedAlgorithm) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not a public key in PEM format"
        raise StartupError(f"--jwt-public-key: cannot use {settings.jwt_public_key}: {cause}") from None
    if isinstance(key, rsa.RSAPublicKey):
        return key, ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"]
    if isinstance(key, ec.EllipticCurvePublicKey):
        return key, ["ES256", "ES384", "ES512"]
    return key, ["EdDSA"]


class Auth:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._keys, self._jwt = _api_keys(settings.api_key), _jwt_key(settings)
        self._key_set = None if settings.jwks_url is None else KeySet(settings.jwks_url)
        self._assistants = settings.named_assistants
        self.required = bool(self._keys or self._jwt or self._key_set)
        if self.required and settings.no_auth:
            raise StartupError("--no-auth cannot be combined with API keys or JWT verification")
        if not (self.required or settings.no_auth or is_loopback(settings.host)):
            raise StartupError(
                f"--host {settings.host} is open to other machines: "
                "add --api-key, --jwt-secret or --jwt-public-key, or else --no-auth"
            )

    async def identify(self, token: str | None) -> Identity:
        if not self.required:
            return Identity(DEFAULT_IDENTITY)
        if not token:
            raise BadToken("this server needs a token")
        if name := self._keys.get(_digest(token)):
            return Identity(name)
        try:
            claims = jwt.decode(
                token,
                *await self._key_for(token),
                audience=self._settings.jwt_audience,
                issuer=self._settings.jwt_issuer,
                options={"require": ["exp", "sub"], "verify_iat": False},
            )
            identity = Identity(claims["sub"], float(claims["exp"]))
        except jwt.ExpiredSignatureError:
            raise BadToken("the token has expired") from None
        except (jwt.MissingRequiredClaimError, jwt.InvalidAudienceError, jwt.InvalidIssuerError) as error:
            raise BadToken(f"the token is not valid: {error}") from None
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError):
            raise BadToken("the token is not valid") from None
        if not identity.name or whole_characters(identity.name) != identity.name:
            raise BadToken("the token's sub is empty or not valid text")
        return replace(identity, assistant=self._bound_assistant(claims.get("assistant")))

    async def _key_for(self, token: str) -> tuple[Any, list[str]]:
        if self._key_set:
            key = await self._key_set.key_for(token)
            return key, [key.algorithm_name]
        if not self._jwt:
            raise BadToken("the token is not valid")
        return self._jwt

    def _bound_assistant(self, claim: object) -> str | None:
        if claim == UNRESTRICTED or (claim is None and not self._assistants):
            return None
        if claim is None:
            raise BadToken(f'the token needs the claim assistant: the name of one, or "{UNRESTRICTED}"')
        if not isinstance(claim, str) or claim not in self._assistants:
            raise BadToken("the token's assistant is not one of this server's (--assistants)")
        return claim
