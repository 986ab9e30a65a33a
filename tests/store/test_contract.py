"""What both stores must do."""

import asyncio
from dataclasses import replace

import pytest

from tests.support.appends import AWKWARD, KEY, META, create, events, extend
from tests.support.servers import until
from warmchat.store.interface import SessionKey, Signal
from warmchat.store.journal import Journal
from warmchat.store.redis.store import RedisStore


async def test_a_session_comes_back_whole_after_reopening(open_store):
    store, key = await open_store(), SessionKey(AWKWARD, "chat")
    messages = [{"id": name, "content": AWKWARD} for name in "zam"]
    assert await store.append([create(key, 2, title=AWKWARD, messages=messages, turns={"t": "v"})]) == [True]
    stored = await (await open_store()).load(key)
    assert (stored.title, stored.meta, stored.messages, stored.turns) == (AWKWARD, META, messages, {"t": "v"})
    assert stored.events == events(0, 2)


async def test_a_replaced_message_keeps_its_place(store):
    await store.append([create(messages=[{"id": "a"}, {"id": "b"}])])
    await store.append([extend(1, messages=[{"id": "c"}, {"id": "a", "new": True}], title="ignored")])
    stored = await store.load(KEY)
    assert (stored.messages, stored.title) == ([{"id": "a", "new": True}, {"id": "b"}, {"id": "c"}], "first")


async def test_repeating_an_append_changes_nothing(store):
    for append in (create(), extend(1, 2), extend(3, 0)):
        assert await store.append([append, append]) == [True, True]
    assert (await store.load(KEY)).events == events(0, 3)


@pytest.mark.parametrize("wrong", [extend(5), extend(0, claim=True), extend(2, writer="other"), extend(1, writer="o")])
async def test_a_wrong_seq_or_writer_applies_nothing_and_spares_the_rest_of_the_batch(store, wrong):
    await store.append([create(count=2)])
    before = await store.load(KEY)
    wrong = replace(wrong, messages=[{"id": "x"}], turns={"x": "x"}, meta=replace(META, head="x"), keep_from=2)
    assert await store.append([wrong, create(SessionKey("ann", "other"))]) == [False, True]
    assert await store.load(KEY) == before


async def test_a_claim_fences_off_the_earlier_writer(store):
    await store.append([create()])
    assert await store.append([extend(1, 0, "new", claim=True), extend(1), extend(1, 1, "new")]) == [True, False, True]


async def test_a_late_write_cannot_revive_a_deleted_session(store):
    await store.append([create(messages=[{"id": "a"}], turns={"t": "v"})])
    assert [await store.delete(KEY), await store.delete(KEY)] == [True, False]
    assert await store.append([extend(1, claim=True, meta=META), extend(0, 0, claim=True)]) == [False, False]
    assert not await store.rename(KEY, "title")
    assert (await store.load(KEY), await store.summaries("ann", None, 9)) == (None, [])
    await store.append([create()])
    assert ((await store.load(KEY)).messages, (await store.load(KEY)).turns) == ([], {})


async def test_a_conditional_deletion_spares_a_session_that_has_gone_on(store):
    await store.append([create(count=2)])
    assert not await store.delete(KEY, at=1) and await store.summaries("ann", None, 9)
    assert await store.delete(KEY, at=2) and not await store.load(KEY)


async def test_compaction_keeps_the_tail(store):
    await store.append([create(count=5)])
    await store.append([extend(5, 0, keep_from=5)])
    assert await store.append([extend(5)]) == [True]
    assert (await store.load(KEY)).events == events(4, 2)


async def test_a_subscription_gives_the_backlog_then_live_events_and_signals(store):
    heard = []
    await store.append([create(count=3), create(SessionKey("bob", "chat"))])
    await store.subscribe(KEY, 1, heard.append)
    await store.append([extend(3), extend(1, key=SessionKey("bob", "chat"))])
    for signal in (signals := [Signal("cancel", "t"), Signal("present")]):
        await store.signal(KEY, signal)
    await store.unsubscribe(KEY, heard.append)
    await store.append([extend(4)])
    assert heard == events(1, 3) + signals


async def test_listing_pages_through_one_owners_sessions_newest_first(store):
    times = {"a": 5.0, "b": 7.25, "c": 7.25, "d": 7.25, "e": 1.0}
    await store.append([create(SessionKey("ann", name), meta=replace(META, updated=at)) for name, at in times.items()])
    await store.append([create(SessionKey("ann/", "x"), meta=replace(META, updated=0.5))])
    assert await store.rename(SessionKey("ann", "d"), "renamed")
    seen, before = [], None
    while page := await store.summaries("ann", before, 2):
        seen, before = seen + page, (page[-1].updated, page[-1].id)
    assert [summary.id for summary in seen] == list("dcbae")
    assert (seen[0].title, seen[0].created, seen[0].updated) == ("renamed", 1.0, 7.25)
    assert await store.unused_since(5.0, 9) == [("ann/", "x"), ("ann", "e")]


async def test_writes_that_wait_together_share_one_commit(store, monkeypatch):
    sizes, append = [], store.append
    monkeypatch.setattr(store, "append", lambda batch: sizes.append(len(batch)) or append(batch))
    journal = Journal(store)
    assert all(await asyncio.gather(*(journal.write(create(SessionKey("ann", str(n)))) for n in range(8))))
    assert sizes == [8]


async def test_redis_carries_events_and_signals_to_another_process_even_after_a_restart(redis_server):
    writer, follower, heard = await RedisStore.open(redis_server.url), await RedisStore.open(redis_server.url), []
    await follower.subscribe(KEY, 0, heard.append)
    await writer.append([create()])
    await writer.signal(KEY, Signal("cancel", "t"))
    await until(lambda: len(heard) == 2)
    redis_server.kill()
    redis_server.start()
    await until(lambda: Signal("missed") in heard)
    assert await writer.append([extend(1)]) == [True]
    assert await writer.delete(KEY)
    await until(lambda: len(heard) == 5)
    assert heard == [*events(0, 1), Signal("cancel", "t"), Signal("missed"), *events(1, 1), Signal("deleted")]
    assert redis_server.client.keys() == ["warmchat:format"]
    await writer.close()
    await follower.close()


@pytest.mark.parametrize("refused", [{}, {"writer": "other"}, {"after": 0, "writer": "other"}, {"after": 5}])
async def test_many_sessions_deltas_in_one_batch_are_each_fenced_by_themselves(store, refused):
    keys = [SessionKey(owner, "chat") for owner in ("ann", AWKWARD, "bo")]
    assert all(await store.append([create(key) for key in keys]))
    batch = [extend(1, key=key) for key in keys[:2]] + [extend(**{"after": 1, "key": keys[2]} | refused)]
    for _ in range(2):  # a retry is harmless
        assert await store.append(batch) == [True, True, not refused]
    assert [(await store.load(key)).events for key in keys] == [
        events(0, 2),
        events(0, 2),
        events(0, 2 - bool(refused)),
    ]
