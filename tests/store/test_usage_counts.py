"""Each identity's tokens by day, in both stores."""

import asyncio
import sqlite3
from contextlib import closing

from tests.support.appends import AWKWARD, KEY, create
from warmchat.store.interface import DayUsage
from warmchat.store.sqlite.store import FILE, SqliteStore

MONDAY, TUESDAY = DayUsage("2026-03-02", 10, 4, 3), DayUsage("2026-03-03", 7, 0, 1)


async def test_usage_adds_up_by_day_and_outlives_sessions_and_restarts(open_store):
    store = await open_store()
    await store.append([create()])
    await store.add_usage(KEY.owner, TUESDAY)
    await asyncio.gather(*(store.add_usage(KEY.owner, MONDAY) for _ in range(20)))
    await store.delete(KEY)
    store = await open_store()
    assert await store.usage(KEY.owner) == [DayUsage(MONDAY.day, 200, 80, 60), TUESDAY]
    assert await store.usage(KEY.owner, since=TUESDAY.day) == [TUESDAY]
    assert await store.usage("somebody else") == []


async def test_owners_are_listed_in_pages_and_deleted_one_by_one(store):
    for owner in ("é", "b", "", AWKWARD):
        await store.add_usage(owner, MONDAY)
        await store.add_usage(owner, TUESDAY)
    assert await store.usage_owners(None, 2) == ["", AWKWARD]
    assert await store.usage_owners("", 9) == [AWKWARD, "b", "é"]
    await store.delete_usage(AWKWARD)
    assert await store.usage_owners(None, 9) == ["", "b", "é"]
    assert (await store.usage(AWKWARD), await store.usage("b")) == ([], [MONDAY, TUESDAY])


async def test_restoring_usage_never_lowers_it_or_counts_it_twice(store):
    await store.add_usage("ann", MONDAY._replace(prompt_tokens=99, completion_tokens=1))
    for usage in (MONDAY, TUESDAY) * 2:
        await store.restore_usage("ann", usage)
    assert await store.usage("ann") == [MONDAY._replace(prompt_tokens=99), TUESDAY]


async def test_a_file_of_the_current_format_without_the_table_opens(tmp_path):
    await (await SqliteStore.open(tmp_path)).close()
    with closing(sqlite3.connect(tmp_path / FILE)) as db:
        db.execute("DROP TABLE usage")
    store = await SqliteStore.open(tmp_path)
    await store.add_usage("ann", MONDAY)
    assert await store.usage("ann") == [MONDAY]
    await store.close()
