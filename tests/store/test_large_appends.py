"""A large append is written in bounded parts, and is still all or nothing."""

import asyncio
from dataclasses import replace

import pytest

from tests.support.appends import KEY, META, create, extend
from tests.support.wire import Wire
from warmchat.client import Sessions
from warmchat.sessions.search import best_message
from warmchat.store.documents import PART_BYTES, PART_MESSAGES, parts_of
from warmchat.store.interface import Event, StoreUnavailable
from warmchat.store.journal import Journal
from warmchat.store.sqlite.store import FILE

OLD = {"id": "old", "content": "old"}
NEW = [{"id": f"m{number}", "content": f"staged{number} " + "x" * 100} for number in range(1000)]


@pytest.fixture(params=["a new session", "an old session"])
async def large(request, store):
    if request.param == "a new session":
        return create(messages=NEW, added=len(NEW))
    await store.append([create(messages=[OLD])])
    return extend(1, messages=NEW, added=len(NEW))


async def stage_some(store, append):
    part = next(parts_of(append.messages, append.added))
    assert await store.stage(append, part)
    return replace(append, staged=len(part))


async def test_it_is_invisible_until_it_is_whole(store, large, monkeypatch):
    before, stage, sizes = (await store.load(KEY), await store.summaries("ann", None, 9)), store.stage, []

    async def stage_and_look(append, part):
        sizes.append(len(part))
        assert await stage(append, part)
        assert (await store.load(KEY), await store.summaries("ann", None, 9)) == before
        return True

    monkeypatch.setattr(store, "stage", stage_and_look)
    assert await Journal(store).write(large)
    assert sizes == [PART_MESSAGES] * 3
    assert (await store.load(KEY)).messages == [OLD] * large.after + NEW


async def test_another_writer_discards_what_was_staged(store, large):
    staged = await stage_some(store, large)
    other = extend(large.after, writer="other", claim=True, meta=META, messages=[{"id": "m1", "content": "other"}])
    assert await store.append([other]) == [True]
    assert not await store.stage(staged, next(parts_of(NEW[staged.staged :], 0)))
    assert await store.append([staged]) == [False]
    assert (await store.load(KEY)).messages == [OLD] * large.after + other.messages
    assert await store.message(KEY, "m2") is None
    (scanned,) = await store.scan("ann", None, ["staged"])
    assert not scanned.matches.masks


async def test_a_failed_one_leaves_nothing(store, large, monkeypatch, each_store, request, tmp_path):
    async def fail(batch):
        raise StoreUnavailable("full")

    before = await store.load(KEY)
    monkeypatch.setattr(store, "append", fail)
    with pytest.raises(StoreUnavailable):
        await Journal(store).write(large)
    await store.scrub([])
    if each_store:
        client = request.getfixturevalue("redis_server").client
        assert client.hlen("warmchat:{ann/chat}:messages") == large.after
    else:
        assert not any(b"staged1" in path.read_bytes() for path in tmp_path.glob(f"{FILE}*"))
    assert await store.load(KEY) == before


@pytest.mark.parametrize("each_store", ["sqlite"], indirect=True)
async def test_sqlite_discards_at_its_start_what_a_killed_server_staged(store, large, open_store, tmp_path):
    await stage_some(store, large)
    store = await open_store()
    await store.scrub([])
    assert not any(b"staged1" in path.read_bytes() for path in tmp_path.glob(f"{FILE}*"))
    assert await Journal(store).write(replace(large, claim=True))


@pytest.mark.parametrize("each_store", ["redis"], indirect=True)
async def test_a_new_sessions_keys_expire_only_while_they_are_staged_and_an_evicted_one_is_noticed(store, redis_server):
    client, append = redis_server.client, create(messages=NEW, added=len(NEW))
    staged = await stage_some(store, append)
    assert {client.ttl(key) > 0 for key in client.keys("warmchat:{*")} == {True}
    client.delete("warmchat:{ann/chat}:messages")
    assert await store.append([staged]) == [False]
    assert await Journal(store).write(append)
    assert {client.ttl(key) for key in client.scan_iter()} == {-1} and (await store.load(KEY)).messages == NEW


async def test_a_large_event_is_stored_without_its_messages_and_comes_back_with_them(store):
    question, reply = {"id": "q", "content": "?" * 100_000}, {"id": "r", "content": "A", "reason": None}
    started = Event(1, "w", {"type": "turn.started", "messages": [question, reply]})
    await store.append([replace(create(messages=[question, reply]), events=[started])])
    await store.append([extend(1, messages=[reply | {"content": "An answer", "reason": "stop"}])])
    heard = []
    await store.subscribe(KEY, 0, heard.append)
    assert heard[0].frame["messages"] == ["q", reply] and (await store.load(KEY)).events[0] == started


async def test_a_long_session_is_searched_in_several_calls(store):
    messages = [{"id": f"m{number:04}", "content": f"word{number} " * 2} for number in range(5000)]
    messages[4500]["content"], messages[4900]["content"] = "heron egret", "flamingo"
    await Journal(store).write(create(messages=messages, added=len(messages), meta=replace(META, size=10 << 20)))
    for words, expected in (
        (["flamingo", "heron", "egret"], "m4500"),
        (["word1"], "m0001"),
        (["heron", "word5000"], None),
    ):
        (scanned,) = await store.scan("ann", None, words)
        assert not scanned.matches.masks and (await store.scan_rest(KEY, words, scanned.matches.rest)).rest
        assert await best_message(store, KEY, words, scanned.matches) == expected


async def test_a_large_import_and_its_fork_make_only_bounded_writes(start_server, each_store, monkeypatch):
    server = await start_server(**each_store)
    store, sessions, sizes = server.backend.services.store, Sessions(server.url), []
    append = store.append

    def measured(batch):
        sizes.extend(sum(len(str(message)) for message in each.messages[each.staged :]) for each in batch)
        return append(batch)

    monkeypatch.setattr(store, "append", measured)
    messages = [{"role": role, "content": "x" * 2000} for role in ("user", "assistant")] * 1000
    await (await Wire.open(server)).turn(messages=messages, reply=False)
    fork = await sessions.fork("s")
    assert (await sessions.get(fork["id"]))["messages"] == (await sessions.get("s"))["messages"]
    assert len(sizes) == 2 and max(sizes) < PART_BYTES


async def test_changing_metadata_again_and_again_grows_neither_the_log_nor_the_store(start_server, each_store, request):
    server = await start_server(**each_store)
    wire, sessions = await Wire.open(server), Sessions(server.url)
    message = await wire.turn("x" * 1_000_000, reply=False)

    async def stored_bytes():
        if each_store:
            client = request.getfixturevalue("redis_server").client
            return sum(client.memory_usage(key, samples=0) for key in client.scan_iter())
        await server.backend.services.store.scrub([])
        return (server.backend.settings.data_dir / FILE).stat().st_size

    before = await stored_bytes()
    for number in range(12):
        changed = await sessions.update_message("s", message["id"], metadata={"number": number})
        assert changed == message | {"metadata": {"number": number}} == (await wire.expect("turn.done"))["message"]
    assert len((await server.stored("s")).events) <= 5 and await stored_bytes() < before + 1_100_000


async def test_a_socket_on_another_replica_gets_a_large_turn_whole(start_server, redis_server):
    here, there = [await start_server(redis_url=redis_server.url) for _ in range(2)]
    wire, other = await asyncio.gather(Wire.open(here), Wire.open(there))
    for content in ("small", "x" * 100_000, "small again"):
        message = await wire.turn(content, reply=False)
        assert await other.done(message["turn"]) == message
    assert other.events == wire.events
