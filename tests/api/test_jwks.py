"""`--jwks-url`, against a key server on loopback."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.wire import Wire
from warmchat.api import jwks
from warmchat.app import build_app
from warmchat.errors import StartupError
from warmchat.settings import Settings

KEYS = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("old", "new")}
SHARED = "s" * 32


def published(name):
    return jwt.algorithms.ECAlgorithm.to_jwk(KEYS[name].public_key(), as_dict=True) | {"kid": name}


def signed(name, key=None, algorithm="ES256", **claims):
    claims = {"sub": "ann", "exp": time.time() + 600, "aud": "shop"} | claims
    return jwt.encode(claims, key or KEYS[name], algorithm, {"kid": name})


@pytest.fixture
def service():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.fetches += 1
            self.send_response(200 if server.keys else 503)
            self.end_headers()
            self.wfile.write(
                server.keys.encode() if isinstance(server.keys, str) else json.dumps({"keys": server.keys}).encode()
            )

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.keys, server.fetches = [published("old")], 0
        server.flags = {"jwks_url": f"http://127.0.0.1:{server.server_port}/keys", "jwt_audience": "shop"}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


async def status_for(server, token, path="/v1/identity"):
    return (await server.http.get(path, headers={"Authorization": f"Bearer {token}"})).status_code


async def test_keys_rotate_without_a_restart(start_server, service, monkeypatch):
    monkeypatch.setattr(jwks, "COOLDOWN_SECONDS", 0)
    server = await start_server(**service.flags)
    assert (await (await Wire.open(server, token=signed("old"))).turn("say Hi"))["content"] == "Hi"
    assert await status_for(server, signed("new")) == 401
    service.keys = [published("new")]
    assert [await status_for(server, signed(name)) for name in ("new", "old")] == [200, 401]


async def test_a_bad_token_is_refused_and_causes_no_further_fetch(start_server, service, monkeypatch):
    monkeypatch.setattr(jwks, "COOLDOWN_SECONDS", 600)
    service.keys.append(jwt.algorithms.HMACAlgorithm.to_jwk(SHARED, as_dict=True) | {"kid": "shared"})
    server = await start_server(**service.flags)
    forged = [signed("old", KEYS["new"]), signed("old", SHARED, "HS256"), signed("shared", SHARED, "HS256")]
    for token in ["nonsense", signed("new"), signed("old", aud="another shop"), *forged]:
        assert await status_for(server, token) == 401
    assert service.fetches == 1


@pytest.mark.parametrize("keys", [[], "<html>Sign in to this network</html>"])
async def test_while_the_keys_cannot_be_fetched_clients_are_told_to_try_again(start_server, service, keys):
    service.keys, server = keys, await start_server(**service.flags)
    assert [await status_for(server, signed("old"), path) for path in ("/v1/identity", "/v1/models")] == [503, 503]
    wire = await Wire.connect(server)
    await wire.send("hello", token=signed("old"))
    assert (await wire.closed()).code == 1013
    service.keys = [published("old")]
    assert await status_for(server, signed("old")) == 200


@pytest.mark.parametrize("url", ["http://keys.example/jwks", "file:///keys.json", "keys.example"])
def test_keys_must_come_over_https(url):
    with pytest.raises(StartupError, match="--jwks-url: expected an https"):
        build_app(Settings(jwks_url=url), None)
