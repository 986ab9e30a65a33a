"""What test_ray_serve.py runs inside its namespace. It is one story, as Ray is slow to start."""

import asyncio
import os
import signal
import sys
from pathlib import Path
from pkgutil import resolve_name

import httpx
import yaml

from tests.support.haproxy import HaProxy
from tests.support.ray_cluster import CONFIG, both_replicas, naming_its_process, ray_serve
from tests.support.redis_server import RedisServer
from tests.support.servers import PATIENCE
from tests.support.wire import Wire

KEY = "a-key"
TEXT = " ".join(f"é{number}" for number in range(30))


def create_parrot(settings):
    from tests.support.parrot import Parrot
    from warmchat.app import build_app

    assert settings.host == "0.0.0.0"  # the proxy's, by which auth is required
    return naming_its_process(build_app(settings, Parrot(delay=0.01).load))


def build(arguments):
    from warmchat.ray_serve.replica import bind

    return bind(arguments, create_parrot)


def pid_of(wire):
    return int(wire.socket.response.headers["x-pid"])


async def subprotocols_and_close_codes_pass(proxy):
    wire = await Wire.open(proxy, token=KEY, binary=True)
    assert wire.binary and (await wire.turn("say hello"))["content"] == "hello"
    for token, origin, code in (("wrong", None, 4401), (KEY, "https://foreign.example", 4403)):
        wire = await Wire.connect(proxy, origin=origin)
        if not origin:
            await wire.send("hello", token=token)
        assert (await wire.closed()).code == code


async def a_session_stays_on_one_replica(proxy):
    used = set()
    async with httpx.AsyncClient(base_url=proxy.http_url, trust_env=False, timeout=PATIENCE) as http:
        for session in map(str, range(24)):
            wire = await Wire.open(proxy, session, token=KEY)
            await wire.socket.close()
            response = await http.get(f"/v1/sessions/{session}")
            assert (response.status_code, int(response.headers["x-pid"])) == (401, pid_of(wire))
            used.add(pid_of(wire))
    assert len(used) == 2


async def a_killed_replicas_reply_is_carried_on(proxy):
    first = await Wire.open(proxy, "killed", token=KEY)
    turn = await first.start(f"say {TEXT}", max_tokens=1000)
    await first.expect("delta")
    os.kill(pid_of(first), signal.SIGKILL)
    await first.closed()
    second = await Wire.open(proxy, "killed", cursor=first.events[-1]["cursor"], token=KEY)
    assert second.ready["resumed"] and pid_of(second) != pid_of(first)
    assert (await second.done(turn))["content"] == first.text(turn) + second.text(turn) == TEXT


async def a_stopped_replica_closes_its_sockets_and_gives_up_its_lease(proxy, redis):
    from ray import serve

    wire = await Wire.open(proxy, "stopped", token=KEY)
    await wire.start("babble", max_tokens=3000)
    await wire.expect("delta")
    signals = redis.client.pubsub()
    signals.psubscribe("*stopped*")
    deleting = asyncio.create_task(asyncio.to_thread(serve.delete, "warmchat"))
    assert (await wire.closed()).code == 1012
    await deleting
    assert any("released" in str(message["data"]) for message in iter(signals.get_message, None))


def the_shipped_file_names_a_builder():
    from ray import serve

    [application] = yaml.safe_load(CONFIG.read_text())["applications"]
    assert isinstance(resolve_name(application["import_path"])(application["args"]), serve.Application)


async def tell(proxy, redis):
    the_shipped_file_names_a_builder()
    await both_replicas(proxy)
    await subprotocols_and_close_codes_pass(proxy)
    await a_session_stays_on_one_replica(proxy)
    await a_killed_replicas_reply_is_carried_on(proxy)
    await a_stopped_replica_closes_its_sockets_and_gives_up_its_lease(proxy, redis)


def main(folder):
    redis = RedisServer(folder)
    arguments = {"lease": "1s", "kv_memory": "16MB", "disk_cache": 0, "cache_dir": str(folder / "cache")}
    variables = {"WARMCHAT_REDIS_URL": redis.url, "WARMCHAT_API_KEY": KEY}
    with ray_serve("tests.deploy.ray_story:build", arguments, variables) as port, HaProxy(folder, [port]) as proxy:
        asyncio.run(tell(proxy, redis))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
