"""Live replicas on one cache folder."""

import asyncio
import os
import shutil
import threading

import pytest

from tests.support.parrot import Parrot
from tests.support.pools import Pool, text
from tests.support.scripted import PAGE
from tests.support.servers import scrape, until
from tests.support.wire import Wire
from warmchat.cache import tiers
from warmchat.cache.types import NO_SESSION, CacheKey


def pages_of(pool, session):
    return len(list((pool.files.folder / session).glob("*")))


@pytest.fixture
def replica(tmp_path):
    pools = []

    def start(disk=100):
        pools.append(Pool(16, disk=disk, folder=tmp_path))
        return pools[-1]

    yield start
    for pool in pools:
        pool.cache.close()


@pytest.mark.parametrize("session", ["s", NO_SESSION])
def test_a_history_stays_warm_as_it_moves_between_replicas(replica, session):
    here, there = replica(), replica()
    for pool, length, reused in [(here, 14, 0), (there, 26, 14), (here, 39, 26), (there, 42, 39)]:
        assert pool.reused(text(0, length), session=session, shared_length=6) == reused
        pool.flush()
    assert len(list(here.files.folder.glob("*/*"))) == 11  # no old last page is left


def test_another_identity_finds_only_the_servers_own_tokens(replica):
    here, there = replica(), replica()
    here.reused(text(0, 30), salt=b"ann", session=NO_SESSION, shared_length=8)
    here.flush()
    assert there.reused(text(0, 30), salt=b"bob", session=NO_SESSION, shared_length=8) == 8


def test_a_short_follow_up_looks_for_nothing(replica):
    pool = replica()
    pool.reused(text(0, 30))
    assert pool.cache.find_on_disk(text(0, 30 + PAGE), CacheKey(b"a", "s")) is None


def test_a_replica_evicts_its_own_pages_and_not_those_that_have_moved_on(replica):
    here, there = replica(disk=8), replica(disk=4)
    here.reused(text(0, 16), session="moved")
    here.reused(text(1, 16), session="stayed")
    here.flush()
    there.reused(text(0, 16), session="moved")
    there.flush()
    here.reused(text(2, 32), session="new")
    here.flush()
    assert (pages_of(here, "moved"), pages_of(here, "stayed")) == (4, 0)
    there.reused(text(3, 16), session="newer")
    there.flush()
    assert pages_of(here, "moved") == 0


def test_a_page_in_use_whose_file_has_gone_is_written_again_but_not_for_a_deleted_session(replica, monkeypatch):
    here, there = replica(), replica()
    here.reused(text(0))
    here.reused(text(0), session="deleted")
    here.flush()
    shutil.rmtree(here.files.folder)
    monkeypatch.setattr(tiers, "RENEW_SECONDS", 0)
    here.reused(text(0))
    here.flush()
    assert (there.reused(text(0, 15)), pages_of(here, "deleted")) == (14, 0)


def test_files_that_vanish_once_found_are_recomputed(replica):
    here, there = replica(), replica()
    here.reused(text(0))
    here.flush()
    there.cache.find_on_disk(text(0), CacheKey(b"a", "s")).result()
    shutil.rmtree(here.files.folder)
    assert there.reused(text(0)) == 0


def test_a_start_removes_only_the_unfinished_files_that_are_abandoned(replica):
    (folder := replica().files.folder / "s").mkdir()
    (folder / "live.part").touch()
    (folder / "old.part").touch()
    os.utime(folder / "old.part", (0, 0))
    replica()
    assert [path.name for path in folder.iterdir()] == ["live.part"]


def test_a_stuck_disk_is_waited_for_only_once(replica):
    pool, stuck = replica(), threading.Event()
    pool.files.stamp_of = lambda *_: stuck.wait() and 0
    try:
        assert pool.reused(text(0)) == 0
        assert pool.cache.find_on_disk(text(1), CacheKey(b"a", "s")) is None
    finally:
        stuck.set()


async def test_a_chat_completions_history_that_moves_is_restored(start_server, tmp_path):
    here, there = [await start_server(disk_cache="64MB", data_dir=tmp_path / name) for name in "ab"]
    messages = [{"role": "user", "content": "x" * 300}]
    first = (await here.http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 20})).json()
    await asyncio.wrap_future(here.generator.engine.forget("nobody"))  # after all earlier writes
    messages += [{"role": "assistant", "content": first["choices"][0]["message"]["content"]}, messages[0]]
    second = (await there.http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1})).json()
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] > first["usage"]["total_tokens"] - PAGE


async def test_a_running_reply_is_resumed_from_the_kv_that_its_server_left(start_server, redis_server):
    shared = {"disk_cache": "64MB", "redis_url": redis_server.url, "no_read_ahead": False}
    here, there = await start_server(Parrot(0.002), **shared), await start_server(**shared)
    wire = await Wire.open(here)
    turn = await wire.start("x" * 500, max_tokens=300)
    await until(lambda: any(sequence.generated > 20 for sequence in here.sequences))
    await here.stop()
    reply = await (await Wire.open(there)).done(turn)
    assert (reply["reason"], len(reply["content"])) == ("length", 300)
    assert (await scrape(there))["takeovers_total"] == 1
    assert 0 < sum(count for batch in there.runner.batches for _, count in batch) < 300


def test_a_replica_that_restarts_trims_only_its_own_files(replica):
    here, there = replica(disk=8), replica(disk=8)
    for number, pool in enumerate([here, here, there, there]):
        pool.reused(text(number), session=str(number))
        pool.flush()
    there.cache.close()
    replica(disk=4).flush()
    assert [pages_of(here, str(number)) for number in range(4)] == [4, 4, 0, 4]
