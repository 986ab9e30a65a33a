"""What only a shared store does."""

import asyncio
import datetime
import ipaddress
import logging

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from redis.crc import key_slot

from tests.store.test_contract import KEY, create, extend
from tests.support.redis_server import free_port
from tests.support.servers import PATIENCE
from tests.support.wire import Wire
from warmchat.errors import StartupError
from warmchat.store.interface import Hold
from warmchat.store.redis.store import RedisStore


@pytest.fixture
async def open_store(redis_server):
    opened = []

    async def start(lease=60, prefix="warmchat"):
        opened.append(await RedisStore.open(redis_server.url, prefix, lease))
        return opened[-1]

    yield start
    for store in opened:
        await store.close()


def claim(after, writer):
    return extend(after, 0, writer, claim=True, leased=True)


async def test_nobody_can_claim_a_leased_session_until_its_turn_ends(open_store):
    store = await open_store()
    assert await store.append([create(leased=True), claim(1, "other"), extend(1, leased=True)]) == [True, False, True]
    await store.leases.release([Hold(KEY, "other")])
    assert 50 < await store.leases.left(KEY) <= 60
    assert await store.append([extend(2), claim(3, "other"), claim(3, "third")]) == [True, True, False]


@pytest.mark.parametrize("ending", ["runs out", "is released"])
async def test_a_lease_that_has_ended_never_allows_a_write_again(open_store, ending):
    store = await open_store(0.01 if ending == "runs out" else 60)
    await store.append([create(leased=True)])
    if ending == "is released":
        await store.leases.release([Hold(KEY, "w")])
    await asyncio.sleep(0.02)
    await (patient := await open_store()).leases.renew([Hold(KEY, "w")])
    assert await store.leases.left(KEY) == 0
    assert await patient.append([extend(1), claim(1, "w"), claim(1, "new"), extend(1)]) == [False, False, True, False]


async def test_a_renewal_lengthens_a_lease_and_an_orphan_is_given_to_one_server(open_store):
    brief, patient = await open_store(0.01), await open_store()
    await (await open_store(30)).append([create(leased=True)])
    await patient.leases.renew([Hold(KEY, "w")])
    assert await patient.leases.left(KEY) > 50 and await patient.leases.orphans() == []
    await brief.leases.renew([Hold(KEY, "w")])
    async with asyncio.timeout(PATIENCE):
        while not any(found := await asyncio.gather(patient.leases.orphans(), patient.leases.orphans())):
            await asyncio.sleep(0.01)
    assert sorted(found) == [[], [KEY]]


async def test_keys_carry_the_prefix_and_a_sessions_share_a_slot(open_store, redis_server):
    ours, theirs, key = await open_store(prefix="a"), await open_store(prefix="b"), KEY._replace(owner="}{ x")
    await ours.append([create(key, messages=[{"id": "m"}], turns={"t": "v"}, leased=True)])
    assert (await theirs.load(key), await theirs.summaries(key.owner, None, 9)) == (None, [])
    names = set(redis_server.client.keys()) - {"b:format"}
    own = [name for name in names if key.id in name]
    assert all(name.startswith("a:") for name in names)
    assert len(own) == 5 and len({key_slot(name.encode()) for name in own}) == 1


def certificate(folder):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=redis")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    public = builder.add_extension(address, False).sign(key, hashes.SHA256()).public_bytes(pem)
    (folder / "redis.pem").write_bytes(private + public)
    return str(folder / "redis.pem")


async def test_tls_and_a_password_work_and_the_password_is_never_shown(start_server, redis_server, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    path, port = certificate(tmp_path), free_port()
    tls = {"tls-cert-file": path, "tls-key-file": path, "tls-auth-clients": "no", "tls-port": port}
    for name, value in (tls | {"requirepass": "hunter2/@"}).items():
        redis_server.client.config_set(name, value)
    url = f"rediss://:hunter2%2F%40@127.0.0.1:{port}/0?ssl_ca_certs={path}"
    wrong = [url.replace("%40", ""), url.partition("?")[0], url.replace("%2F", "/"), f"{url}&colour=hunter2"]
    wrong.append(f"redis://:a@127.0.0.1:{port}/hunter2@127.0.0.1")
    for each in wrong:
        with pytest.raises(StartupError) as refused:
            await RedisStore.open(each)
        assert "hunter" not in str(refused.value)
    assert "percent-encoded" in str(refused.value)
    server = await start_server(redis_url=url)
    wire = await Wire.open(server)
    assert (await wire.turn("say hi"))["content"] == "hi"
    redis_server.kill()
    refusal = await wire.refused("say more")
    services = server.backend.services
    assert refusal["code"] == "store_unavailable" and str(port) in caplog.text
    assert "hunter" not in f"{caplog.text} {refusal} {services.store.description} {services.settings!r}"
