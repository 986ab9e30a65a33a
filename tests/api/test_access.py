import logging
import time

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from tests.support.wire import Wire
from warmchat.api.auth import Auth, BadToken
from warmchat.errors import StartupError
from warmchat.settings import Settings

SECRET = "a shared secret that is long enough"
EXTENSION = "chrome-extension://abcdefghijklmnop"


def signed(key=SECRET, algorithm="HS256", **changes):
    claims = {"sub": "ann", "exp": time.time() + 600} | changes
    return jwt.encode({name: value for name, value in claims.items() if value is not None}, key, algorithm)


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.mark.parametrize("origin", ["https://foreign.example", "null", "http://127.0.0.1:1", "https://app.example.x"])
async def test_a_foreign_page_is_turned_away(start_server, origin):
    server = await start_server(allow_origin=["https://app.example"])
    closed = await (await Wire.connect(server, origin=origin)).closed()
    assert (closed.code, "--allow-origin" in closed.reason) == (4403, True)
    response = await server.http.delete("/v1/sessions/s", headers={"Origin": origin})
    assert response.status_code == 403
    assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    "origin",
    ["http://127.0.0.1", "http://LOCALHOST:80/", "moz-extension://" + "a" * 36, f"https://{'a' * 200}.example"],
)
async def test_each_refusal_names_the_origin_and_the_flag_that_then_lets_it_in(start_server, caplog, origin):
    server, headers = await start_server(), {"Origin": origin}
    wire = await Wire.connect(server, origin=origin)
    messages = {
        (await wire.expect("error"))["message"],
        (await server.http.get("/v1/sessions", headers=headers)).json()["message"],
        (await server.http.get("/metrics", headers=headers)).json()["message"],
        (await server.http.get("/v1/models", headers=headers)).json()["error"]["message"],
        (await server.http.post("/v1/messages", headers=headers)).json()["error"]["message"],
        (await server.http.get("/api/tags", headers=headers)).json()["error"],
        (await server.http.options("/api/chat", headers=headers | {"Access-Control-Request-Method": "POST"})).text,
    }
    (message,) = messages
    assert (await wire.closed()).code == 4403 and f"the Origin {origin} is not allowed" in message
    assert [record.reason for record in caplog.records if hasattr(record, "reason")] == [message]
    server = await start_server(
        allow_origin=[message.partition("--allow-origin ")[2]], data_dir=server.backend.settings.data_dir / "2"
    )
    assert (await server.http.get("/api/tags", headers=headers)).status_code == 200


async def test_a_refused_host_is_named_and_a_malformed_origin_is_never_offered_as_a_flag(start_server):
    server = await start_server()
    refusal = (await server.http.get("/api/tags", headers={"Host": "chat.lan:8000"})).json()["error"]
    assert refusal.endswith("chat.lan:8000 is not allowed: start the server with --allow-host chat.lan")
    for origin in ("http://a;rm -r b", "http://$(id)", "*"):
        response = await server.http.get("/api/tags", headers={"Origin": origin})
        assert response.status_code == 403 and "--allow-origin" not in response.text


async def test_the_servers_own_and_allowed_origins_work_over_http_too(start_server):
    server = await start_server(allow_origin=["HTTPS://App.Example:443/", EXTENSION])
    await Wire.open(server, origin=f"http://127.0.0.1:{server.port}")
    for origin in ("https://app.example", EXTENSION):
        await Wire.open(server, origin=origin)
        asks = {
            "Access-Control-Request-Method": "PATCH",
            "Access-Control-Request-Headers": "authorization,content-type",
        }
        assert (await server.http.options("/v1/sessions/s", headers={"Origin": origin, **asks})).status_code == 200
        response = await server.http.get("/v1/sessions", headers={"Origin": origin})
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, origin)


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("rebound.example", 403),
        ("127.0.0.1.example", 403),
        ("[", 403),
        ("localhost:1", 200),
        ("[::1]:1", 200),
        ("proxy.example", 200),
    ],
)
async def test_a_domain_pointed_at_loopback_is_turned_away(start_server, host, status):
    server = await start_server(allow_host=["proxy.example"])
    response = await server.http.get("/v1/sessions", headers={"Host": host, "Origin": f"http://{host}"})
    assert response.status_code == status


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"host": "0.0.0.0"}, "--no-auth"),
        ({"host": ""}, "--no-auth"),
        ({"api_key": ["ann="]}, "NAME=KEY"),
        ({"api_key": ["=key"]}, "NAME=KEY"),
        ({"api_key": ["ann=same", "bob=same"]}, "same key"),
        ({"api_key": ["key"], "no_auth": True}, "cannot be combined"),
        ({"jwt_secret": "short"}, "at least 32"),
        ({"jwt_audience": "us"}, "need --jwt-secret"),
        ({"jwt_public_key": "missing.pem"}, "missing.pem"),
    ],
)
def test_unsafe_access_settings_stop_the_start(settings, words):
    with pytest.raises(StartupError, match=words):
        Auth(Settings(**settings))


@pytest.mark.parametrize("settings", [{"no_auth": True}, {"api_key": ["key"]}, {"jwt_secret": SECRET}])
def test_any_choice_of_auth_allows_another_address(settings):
    assert Auth(Settings(host="0.0.0.0", **settings)).required == ("no_auth" not in settings)


async def test_a_keys_name_is_its_identity():
    padded = "c2l4dGVlbiBieXRlcyBrZXk="
    auth = Auth(Settings(api_key=["ann=old", "ann=new==", "bare", padded]))
    assert [(await auth.identify(key)).name for key in ("old", "new==", "bare", padded)] == [
        "ann",
        "ann",
        "default",
        "default",
    ]


@pytest.mark.parametrize(
    "token",
    [
        pytest.param(lambda: signed(exp=time.time() - 5), id="expired"),
        pytest.param(lambda: signed(exp=None), id="no-expiry"),
        pytest.param(lambda: signed(exp=float("inf")), id="endless"),
        pytest.param(lambda: signed(sub=None), id="no-subject"),
        pytest.param(lambda: signed(sub=""), id="empty-subject"),
        pytest.param(lambda: signed(aud="others"), id="foreign-audience"),
        pytest.param(lambda: signed(SECRET[::-1]), id="wrong-key"),
        pytest.param(lambda: signed(None, "none"), id="unsigned"),
        pytest.param(lambda: "🦩", id="not-a-token"),
    ],
)
async def test_a_bad_jwt_is_refused(token):
    with pytest.raises(BadToken):
        await Auth(Settings(jwt_secret=SECRET)).identify(token())


@pytest.mark.parametrize(
    ("algorithm", "make"),
    [
        ("RS256", lambda: rsa.generate_private_key(65537, 2048)),
        ("ES256", lambda: ec.generate_private_key(ec.SECP256R1())),
        ("EdDSA", ed25519.Ed25519PrivateKey.generate),
    ],
)
async def test_a_public_key_verifies_its_own_kind_with_audience_and_issuer(tmp_path, algorithm, make):
    key, pem = make(), tmp_path / "key.pem"
    pem.write_bytes(
        key.public_key().public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    )
    auth = Auth(Settings(jwt_public_key=pem, jwt_audience="chat", jwt_issuer="us"))
    assert (await auth.identify(signed(key, algorithm, aud="chat", iss="us"))).name == "ann"
    for token in (signed(key, algorithm, aud="chat"), signed(key, algorithm, iss="us"), signed(aud="chat", iss="us")):
        with pytest.raises(BadToken):
            await auth.identify(token)


async def test_a_token_goes_in_hello_or_in_a_header(start_server):
    server = await start_server(api_key=["ann=key"])
    await Wire.open(server, token="key")
    await Wire.open(server, additional_headers=bearer("key"))
    for token in (None, "wrong"):
        wire = await Wire.connect(server)
        await wire.send("hello", token=token)
        assert (await wire.closed()).code == 4401
        assert (await server.http.get("/v1/sessions", headers=bearer(token) if token else {})).status_code == 401


async def test_a_socket_closes_when_its_token_expires(start_server):
    wire = await Wire.open(await start_server(jwt_secret=SECRET), token=signed(exp=int(time.time()) + 3))
    closed = await wire.closed()
    assert (closed.code, closed.reason) == (4401, "the token has expired")


async def test_one_identity_can_never_reach_anothers_session_or_cache(start_server, each_store, caplog):
    caplog.set_level(logging.DEBUG, "warmchat")
    server = await start_server(delay=0.001, api_key=["ann=ann-key", "bob=bob-key"], **each_store)
    ann, bob, secret = await Wire.open(server, token="ann-key"), await Wire.open(server, token="bob-key"), "tulip " * 40
    first = await ann.turn(secret)
    turn = await ann.start("more", max_tokens=200)
    await ann.expect("delta")
    await bob.send("cancel", turn=turn)
    assert (await bob.refused("hi", parent=first["id"]))["code"] == "unknown_parent"
    assert (await server.http.get("/v1/sessions", headers=bearer("bob-key"))).json()["sessions"] == []
    for method in ("GET", "PATCH", "DELETE"):
        response = await server.http.request(method, "/v1/sessions/s", headers=bearer("bob-key"), json={"title": "x"})
        assert response.status_code == 404
    assert (await ann.done(turn))["reason"] == "length"
    assert not bob.events
    assert (await bob.turn(secret, turn=turn))["usage"]["cached_tokens"] == 0
    assert (await ann.turn("raise"))["reason"] == "error"
    assert caplog.text
    assert not any(private in caplog.text for private in ("tulip", "ann-key", "bob-key"))
