import os
import stat
import threading
import time

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.pools import PAGE, Pool, page_files, text
from warmchat.cache import copier
from warmchat.cache import pool as tiered_pool
from warmchat.cache.disk import files
from warmchat.cache.prefix import DAY
from warmchat.cache.types import NO_SALT, NO_SESSION, CacheKey


@pytest.fixture
def on_disk(tmp_path):
    """Each call is a new start on the same folder."""
    pools = []

    def start(pages=8, disk=100, **others):
        if pools:
            pools[-1].cache.close()
        pools.append(Pool(pages, disk=disk, folder=tmp_path, **others))
        return pools[-1]

    yield start
    pools[-1].cache.close()


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_evicted_sessions_come_back_whole(on_disk, tier):
    pool = on_disk(**{"host": 0, "disk": 0, tier: 100})
    assert [pool.reused(text(number), session=str(number)) for number in range(10)] == [0] * 10
    assert [pool.reused(text(number, 20), session=str(number)) for number in range(10)] == [14] * 10


def test_each_tier_keeps_to_its_budget_and_evicts_the_oldest(on_disk, tmp_path):
    pool = on_disk(host=6, disk=16)
    for number in range(10):
        pool.reused(text(number), session=str(number))
        pool.flush()
    assert (len(pool.cache.tiers.host), len(page_files(tmp_path))) == (6, 16)
    pool = on_disk(disk=16)
    assert [pool.reused(text(number, 15), session=str(number)) for number in (9, 6, 5)] == [14, 14, 0]


def test_a_stalled_disk_holds_up_neither_eviction_nor_the_host_tier_and_catches_up_from_it(on_disk, monkeypatch):
    monkeypatch.setattr(copier, "MAX_WAIT_SECONDS", None)  # so that any wait for the disk would never end
    pool, go_on = on_disk(host=100), threading.Event()
    write = pool.files.write
    pool.files.write = lambda *page: go_on.wait() and write(*page)
    for number in range(10):
        pool.reused(text(number), session=str(number))
    assert [pool.reused(text(number, 15), session=str(number)) for number in range(10)] == [14] * 10
    go_on.set()
    pool.flush()
    pool = on_disk()
    assert [pool.reused(text(number, 16), session=str(number)) for number in range(10)] == [15] * 10


def test_the_disk_skips_a_page_that_has_left_the_other_tiers_and_it_is_recomputed(on_disk):
    pool, go_on = on_disk(host=8), threading.Event()
    write = pool.files.write
    pool.files.write = lambda *page: go_on.wait() and write(*page)
    for number in range(10):
        pool.reused(text(number), session=str(number))
    go_on.set()
    pool.flush()
    assert [pool.reused(text(number, 15), session=str(number)) for number in (9, 3)] == [14, 0]


def test_files_are_private_and_a_turns_old_last_page_does_not_pile_up(on_disk, tmp_path):
    pool = on_disk()
    for length in range(2, 20):
        pool.reused(text(0, length))
        pool.flush()
    assert len(page_files(tmp_path)) == 5
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [tmp_path / "kv", *tmp_path.glob("kv/**/*")])


@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "swap", "remove"])
@pytest.mark.parametrize("restart", [False, True])
def test_a_damaged_file_is_discarded_and_recomputed(on_disk, tmp_path, damage, restart):
    pool = on_disk(pages=4)
    pool.reused(text(0))
    pool.flush()
    paths = {node.depth: pool.files._path(node, "s") for node in pool.files.scan()}
    data = bytearray(paths[2].read_bytes())
    data[-1] ^= 1
    paths[2].write_bytes({"flip": data, "cut": data[:-9], "swap": paths[1].read_bytes()}.get(damage, b""))
    if damage == "remove":
        paths[2].unlink()
    pool = on_disk(pages=4) if restart else pool
    pool.reused(text(1, 16), session="other")
    assert pool.reused(text(0)) == 2 * PAGE
    assert on_disk().reused(text(0, 15)) == 14


def test_the_files_of_another_model_or_format_are_not_used(on_disk, tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(files, "FORMAT", files.FORMAT + 1)
        on_disk().reused(text(0))
        on_disk(identity="other")
    newer = {path: path.read_bytes() for path in page_files(tmp_path)}
    assert on_disk(identity="other").reused(text(0)) == 0
    pool = on_disk()
    for path in set(page_files(tmp_path)) - set(newer):  # foreign files, put where ours would be
        (pool.files.folder / "s").mkdir(exist_ok=True)
        (pool.files.folder / "s" / path.name).write_bytes(path.read_bytes())
    assert on_disk().reused(text(0)) == 0
    assert len(newer) == 4 and all(path.read_bytes() == data for path, data in newer.items())


def test_deleting_a_session_frees_only_what_it_alone_held_even_after_a_restart(on_disk, tmp_path):
    pool = on_disk()
    pool.reused(text(0), session="gone")
    pool.reused([*text(0, 8), 7], session="stays")
    on_disk().cache.forget("gone").result()
    assert {path.parent.name for path in page_files(tmp_path)} == {"stays"}
    assert on_disk().reused(text(0), session="new") == 8


def test_deleting_a_session_catches_its_copies_in_flight(on_disk, tmp_path):
    pool, copying, go_on = on_disk(host=8), threading.Event(), threading.Event()
    export = pool.memory.export
    pool.memory.export = lambda *page: (export(*page), copying.set(), go_on.wait())[0]
    pool.reused(text(0))
    copying.wait()
    forgetting = pool.cache.forget("s")
    go_on.set()
    forgetting.result()
    assert not page_files(tmp_path) and not pool.cache.tiers.host
    assert pool.reused(text(0), session="new") == 0


def test_a_last_page_that_is_reused_before_it_is_written_still_gets_to_disk(on_disk):
    pool = on_disk()
    pool.reused(text(0))
    pool.end(pool.start([*text(0), 0]), text(0))
    assert on_disk().reused(text(0, 15)) == 14


def test_the_pages_that_go_to_host_memory_are_those_that_will_be_evicted():
    pool = Pool(32)
    pool.cache.add_tiers(100, None, 0, 8 * PAGE)
    pool.cache.set_attached("0", True)
    for number in range(5):
        pool.reused(text(number, 32), session=str(number))
    assert pool.reused(text(1, 32), session="1") == 31


def test_a_stuck_disk_blocks_no_turn(on_disk):
    pool, stuck = on_disk(), threading.Event()
    pool.files.write = lambda *_: stuck.wait()
    assert [pool.reused(text(number), session=str(number)) for number in [*range(200), 0]] == [0] * 201
    stuck.set()


def test_a_full_disk_costs_only_time(on_disk, caplog):
    pool = on_disk(pages=4)
    pool.files.write = lambda *_: (_ for _ in ()).throw(OSError("No space left on device"))
    assert [pool.reused(text(number), session=str(number)) for number in (0, 1, 0)] == [0, 0, 0]
    assert caplog.text.count("No space left") == 1


def test_attached_sessions_are_evicted_last_and_cannot_starve_a_new_one():
    pool = Pool(12)
    pool.cache.set_attached("0", True)
    for number in range(10):
        pool.reused(text(number), session=str(number))
    assert pool.reused(text(0), session="0") == 13
    for number in range(2000):
        pool.cache.set_attached(str(number), True)
        pool.reused(text(number), session=str(number))
    assert pool.start(text(5000, 20), session="background", purpose="background") is None
    assert pool.start(text(5000, 48), session="new")


def test_the_servers_own_tokens_are_shared_by_all_and_nothing_after_them(on_disk):
    pool, own = on_disk(pages=32), text(0, 10)
    pool.reused(own, salt=NO_SALT, session=NO_SESSION, shared_length=10)
    assert pool.reused([*own, *text(1)], salt=b"ann", session="a", shared_length=10) == 10
    assert pool.reused([*own, *text(1)], salt=b"bob", session="b", shared_length=10) == 10
    pool.cache.forget("a")
    pool.cache.forget("b")
    assert on_disk().reused([*own, *text(1)], salt=b"ann", shared_length=10) == 10


def test_pages_with_no_session_expire_first(on_disk, tmp_path, monkeypatch):
    pool = on_disk()
    pool.reused(text(0), session=NO_SESSION)
    pool.reused(text(1))
    pool.flush()
    later = time.time() + 2 * DAY
    with monkeypatch.context() as patched:
        patched.setattr(tiered_pool.time, "time", lambda: later)
        pool.cache.poll()
    pool.flush()
    assert {path.parent.name for path in page_files(tmp_path)} == {"s"}
    assert pool.start(text(0)).reused == 0
    for path in page_files(tmp_path):
        os.utime(path, (0, 0))
    on_disk(identity="another model")
    assert not page_files(tmp_path)


def test_unsent_pages_reach_no_tier_and_no_other_session(on_disk, tmp_path):
    pool = on_disk(pages=32, host=64)
    pool.reused(text(0, 6))
    pool.reused(text(0, 19), purpose="unsent")
    assert pool.cache.acquire(text(0, 20), CacheKey(b"a", "other")).reused == 6
    assert pool.reused([*text(0, 9), 7], purpose="unsent") == 9
    assert pool.reused(text(0, 7)) == 6  # sent, from a page that still holds what was typed after it
    pool.flush()
    assert sum(len(node.tokens) for node in pool.cache.tiers.index.by_digest.values()) == 7
    last = next(node for node in pool.cache.tiers.index.nodes() if node.depth == 1)
    assert list(pool.files.read(last, ["s"]).view("int64")[:PAGE] != 0) == [True, True, True, False]


ACTIONS = st.tuples(
    st.sampled_from(["turn", "turn", "unsent", "background", "end", "cut", "forget", "attach", "detach"]),
    st.sampled_from("abc"),
    st.lists(st.integers(0, 1), min_size=1, max_size=9),
    st.integers(0, 18),
)


@settings(max_examples=150, phases=[Phase.generate])  # threads make shrinking slow
@given(
    actions=st.lists(ACTIONS, min_size=20, max_size=60), host=st.sampled_from([0, 5]), shared=st.sampled_from([0, 6])
)
def test_any_use_of_the_tiers_gives_the_right_kv_and_leaks_nothing(tmp_path_factory, actions, host, shared):
    folder = tmp_path_factory.mktemp("kv")
    pool, running, history = Pool(10, host, 12, folder), {}, dict.fromkeys("abc", ())
    for action, session, tokens, keep in actions:
        if session in running:
            computed = list(history[session])
            pool.end(running.pop(session), computed[:keep] if action == "cut" else computed)
        if action == "forget":
            pool.cache.forget(session)
        elif action in ("attach", "detach"):
            pool.cache.set_attached(session, action == "attach")
        elif action in ("turn", "unsent", "background"):
            history[session] = [*[9] * shared, *history[session][shared:keep], *tokens]
            salt = b"x" if session == "c" else b"y"
            if allocation := pool.start(history[session], salt, session, shared_length=shared, purpose=action):
                running[session] = allocation
    for session, allocation in running.items():
        pool.end(allocation, history[session])
    for session in ("a", "b", "c", NO_SESSION):
        pool.cache.forget(session).result()
    assert (pool.cache.allocated, page_files(folder), pool.cache.tiers.index.by_digest) == (0, [], {})
    assert sorted(pool.start([5] * 10 * PAGE).pages) == list(range(10))
    pool.cache.close()


def test_files_without_a_session_expire_each_by_its_own_age(on_disk, tmp_path):
    pool = on_disk()
    pool.reused(text(0), session=NO_SESSION)
    pool.flush()
    old = page_files(tmp_path)
    pool.reused(text(1), session=NO_SESSION)
    pool.flush()
    for path in old:
        os.utime(path, (time.time() - 1.1 * DAY,) * 2)
    on_disk()
    assert (len(old), len(page_files(tmp_path)), set(old) & set(page_files(tmp_path))) == (4, 4, set())


def test_a_disk_error_is_logged_again_after_a_recovery(on_disk, monkeypatch, caplog):
    def full(*_):
        raise OSError("no space")

    pool, counts = on_disk(), []
    for number, is_full in enumerate([True, True, False, True]):
        with monkeypatch.context() as patch:
            if is_full:
                patch.setattr(pool.files, "write", full)
            pool.reused(text(number), session=str(number))
            pool.flush()
        counts.append(caplog.text.count("no space"))
    assert counts == [1, 1, 1, 2]
