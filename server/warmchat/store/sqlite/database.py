"""The queries that write to the SQLite file. The caller must run them all on one thread."""

import sqlite3
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate, takewhile
from pathlib import Path

from warmchat.store.documents import FORMAT, check_format, dump, dump_event, dump_meta, encode
from warmchat.store.interface import Append, DayUsage, Row, SessionKey
from warmchat.store.sqlite import schema
from warmchat.store.sqlite.reader import KEEP_BAD_BYTES, LAST_SEQ, THE_SESSION, Reader
from warmchat.store.sqlite.reserve import Reserve

# The owners of sessions that nobody can reach. A blob equals no identity's name.
NOBODY = "x''"  # of a deleted session whose rows are still to be erased
UNBORN = "x'00'"  # of a new session whose messages are being staged; its id is its writer's token
BUSY_SECONDS = 2
READERS_MILLISECONDS = 20  # how long emptying the log waits for readers, while replies wait to be stored
LOG_BYTES = 4 << 20  # the log's file is cut back to this when the log starts again, so a larger file needs a checkpoint
PURGE_BYTES = 1 << 20  # erased in one go, while replies wait to be stored
# Each element of the array is an owner, an id, a writer, the last `seq`, and the event that follows that.
INSERT_DELTAS = """
INSERT INTO events
SELECT number, json_extract(value, '$[3]') + 1, json_extract(value, '$[4]')
FROM json_each(?) CROSS JOIN sessions
WHERE owner = json_extract(value, '$[0]') AND sessions.id = json_extract(value, '$[1]')
    AND writer = json_extract(value, '$[2]')
    AND (SELECT max(seq) FROM events WHERE session = number) = json_extract(value, '$[3]')
"""


def _may_write(append: Append, writer: str | None, last: int) -> bool:
    return last == append.after and (append.claim or writer == append.writer)


class Database:
    def __init__(self, path: Path) -> None:
        self.reserve = Reserve(path.parent)
        if not path.exists():
            path.touch(mode=0o600)
        # Check the format on a read-only connection: even closing a writable one could change a newer version's file.
        version = Reader(path).format()
        check_format(version or FORMAT, str(path))
        self.reserve.release()  # the disk may be full, and opening writes to it
        self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False, timeout=BUSY_SECONDS)
        self._db.text_factory = KEEP_BAD_BYTES
        for pragma in (
            "journal_mode = WAL",
            "synchronous = NORMAL",  # `Checkpointer` syncs the log, on another thread
            "foreign_keys = ON",
            "secure_delete = ON",
            "temp_store = MEMORY",
            f"journal_size_limit = {LOG_BYTES}",
        ):
            self._db.execute(f"PRAGMA {pragma}")
        schema.upgrade(self._db, version)
        with suppress(sqlite3.OperationalError):  # on a full disk, these wait for a later start
            for (writer,) in self._db.execute("SELECT writer FROM stagings").fetchall():
                self.unstage(writer)
            while self.purge():  # a kill may have interrupted a deletion
                pass
            schema.give_events_rowids(self._db)
            schema.index_messages(self._db)
        self._db.execute("PRAGMA wal_autocheckpoint = 0")  # `Checkpointer` must see every page that is copied
        self.reserve.fill()

    def append(self, batch: Sequence[Append]) -> list[bool]:
        with self.transaction():
            inserted = self._insert_deltas(batch)
            return [append.key in inserted or self._apply(append) for append in batch]

    def stage(self, append: Append, rows: list[Row]) -> bool:
        with self.transaction():
            number, writer, last = self._find(append.key)
            if not _may_write(append, writer, last):
                return False
            if append.staged:
                if not (number := self._staged_session(append)):
                    return False
            else:
                number = number or self._add_unborn(append.writer)
                self._discard_staged(number)
                query = (
                    "INSERT INTO stagings SELECT ?1, ?2, coalesce(max(place), 0), 0 FROM messages WHERE session = ?1"
                )
                self._db.execute(query, (number, append.writer))
            self._put(number, rows)
            self._db.execute("UPDATE stagings SET count = count + ? WHERE session = ?", (len(rows), number))
            return True

    def unstage(self, writer: str) -> None:
        """A new session is left for `purge`, as it may be large."""
        with self.transaction():
            self._db.execute(f"UPDATE sessions SET owner = {NOBODY} WHERE owner = {UNBORN} AND id = ?", [writer])
            query = (
                f"SELECT number FROM stagings s, sessions WHERE s.writer = ? AND number = session AND owner != {NOBODY}"
            )
            for (number,) in self._db.execute(query, [writer]).fetchall():
                self._discard_staged(number)

    def rename(self, key: SessionKey, title: str) -> bool:
        return self._db.execute(f"UPDATE sessions SET title = ? WHERE {THE_SESSION}", (title, *key)).rowcount > 0

    def set_metadata(self, key: SessionKey, metadata: str) -> None:
        self._db.execute(f"UPDATE sessions SET metadata = ? WHERE {THE_SESSION}", (metadata, *key))

    def delete(self, key: SessionKey, at: int | None) -> bool:
        """Make the session unreachable. `purge` then erases it."""
        is_unchanged = f"? IS NULL OR ? >= {LAST_SEQ}"
        query = f"UPDATE sessions SET owner = {NOBODY}, id = number WHERE {THE_SESSION} AND ({is_unchanged})"
        return self._db.execute(query, (*key, at, at)).rowcount > 0

    def add_usage(self, owner: str, usage: DayUsage) -> None:
        self._put_usage(owner, usage, "{0} + excluded.{0}")

    def restore_usage(self, owner: str, usage: DayUsage) -> None:
        self._put_usage(owner, usage, "max({0}, excluded.{0})")

    def delete_usage(self, owner: str) -> None:
        self._db.execute("DELETE FROM usage WHERE owner = ?", [owner])

    def purge(self) -> bool:
        """Erase some of the deleted sessions' rows, and return whether there may be more."""
        found = self._db.execute(f"SELECT number FROM sessions WHERE owner = {NOBODY}").fetchone()
        if not found:
            return False
        for table, column in (("messages", "id"), ("words", "id"), ("events", "seq")):
            some = f"SELECT {column} FROM {table} WHERE session = ?1 ORDER BY {column} LIMIT ?2"
            query = f"DELETE FROM {table} WHERE session = ?1 AND {column} IN ({some})"
            if self._db.execute(query, (*found, self._rows_to_purge(table, column, *found))).rowcount:
                return True
        self._db.execute("DELETE FROM sessions WHERE number = ?", found)
        return True

    def checkpoint(self) -> tuple[bool, int]:
        """Copy the whole log into the database, and return whether that worked and the log's number of frames."""
        return self._checkpoint("FULL")

    def truncate_log(self) -> bool:
        return self._checkpoint("TRUNCATE")[0]

    def drop_cached_pages(self) -> None:
        self._db.execute("PRAGMA shrink_memory")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def check(self) -> None:
        self._db.execute(f"PRAGMA user_version = {FORMAT}")

    def close(self) -> None:
        self.reserve.release()
        self._db.close()

    def _put_usage(self, owner: str, usage: DayUsage, merged: str) -> None:
        """`merged` is the SQL for a count's new value if the day has a row, with `{0}` for the count's column."""
        counts = ", ".join(f"{column} = {merged.format(column)}" for column in DayUsage._fields[1:])
        query = f"INSERT INTO usage VALUES (?, ?, ?, ?, ?) ON CONFLICT (owner, day) DO UPDATE SET {counts}"
        self._db.execute(query, (owner, *usage))

    def _checkpoint(self, mode: str) -> tuple[bool, int]:
        self._db.execute(f"PRAGMA busy_timeout = {READERS_MILLISECONDS}")
        try:
            is_busy, frames, _ = self._db.execute(f"PRAGMA wal_checkpoint({mode})").fetchone()
        finally:
            self._db.execute(f"PRAGMA busy_timeout = {1000 * BUSY_SECONDS}")
        return not is_busy, frames

    def _rows_to_purge(self, table: str, column: str, session: int) -> int:
        """How many of the first rows come to about `PURGE_BYTES`."""
        query = f"SELECT length(CAST(body AS BLOB)) FROM {table} WHERE session = ? ORDER BY {column} LIMIT 1000"
        sizes = accumulate(size for (size,) in self._db.execute(query, [session]))
        return 1 + sum(1 for _ in takewhile(lambda total: total < PURGE_BYTES, sizes))

    def _find(self, key: SessionKey) -> tuple[int | None, str | None, int]:
        """The session's number, its writer and its last `seq`."""
        query = f"SELECT number, writer, {LAST_SEQ} FROM sessions WHERE {THE_SESSION}"
        return self._db.execute(query, key).fetchone() or (None, None, 0)

    def _add_unborn(self, writer: str) -> int:
        query = f"INSERT INTO sessions VALUES (NULL, {UNBORN}, ?1, ?1, '', 0, 0, '', NULL, NULL)"
        number = self._db.execute(query, [writer]).lastrowid
        assert number
        return number

    def _staged_session(self, append: Append) -> int | None:
        """The number of the session that has all the messages which were staged for this append."""
        query = "SELECT session FROM stagings WHERE writer = ? AND count = ?"
        return next((number for (number,) in self._db.execute(query, (append.writer, append.staged))), None)

    def _discard_staged(self, number: int) -> None:
        if found := self._db.execute("SELECT after FROM stagings WHERE session = ?", [number]).fetchone():
            staged = "FROM messages WHERE session = ?1 AND place > ?2"
            self._db.execute(f"DELETE FROM words WHERE session = ?1 AND id IN (SELECT id {staged})", (number, *found))
            self._db.execute(f"DELETE {staged}", (number, *found))
            self._db.execute("DELETE FROM stagings WHERE session = ?", [number])

    def _put(self, number: int, rows: list[Row]) -> None:
        schema.put_bodies(self._db, "messages", number, [(row.id, row.body) for row in rows])
        schema.put_bodies(self._db, "words", number, [(row.id, row.words.encode()) for row in rows])

    def _insert_deltas(self, batch: Sequence[Append]) -> set[SessionKey]:
        """Insert the running replies' deltas, and return their sessions if all of them applied.

        It is one statement because each hands the GIL over and back, which costs more than its work. If one is refused,
        `_apply` takes the others for retries.
        """
        appends_of = Counter(append.key for append in batch)
        deltas = [append for append in batch if appends_of[append.key] == 1 and append.is_only_an_event]
        if len(deltas) < 2:
            return set()
        rows = [(*each.key, each.writer, each.after, dump_event(each.events[0])) for each in deltas]
        if self._db.execute(INSERT_DELTAS, (dump(rows),)).rowcount == len(deltas):
            return {append.key for append in deltas}
        return set()

    def _apply(self, append: Append) -> bool:
        execute, meta = self._db.execute, append.meta
        number, writer, last = self._find(append.key)
        if append.events and writer == append.writer and last == append.events[-1].seq:
            return True
        if not _may_write(append, writer, last) or not (number or (meta and append.events)):
            return False
        staged_in = self._staged_session(append) if append.staged else None
        if staged_in:
            execute("DELETE FROM stagings WHERE session = ?", [staged_in])
        elif append.staged:
            return False
        elif number and append.messages:
            self._discard_staged(number)
        if number is None:
            assert meta
            number = staged_in or self._add_unborn(append.writer)
            row = (*append.key, meta.created, meta.updated, dump_meta(meta), number)
            execute("UPDATE sessions SET owner = ?, id = ?, created = ?, updated = ?, meta = ? WHERE number = ?", row)
            if append.metadata:
                self.set_metadata(append.key, dump(append.metadata))
        elif meta:
            row_update = (append.writer, meta.updated, dump_meta(meta), number)
            execute("UPDATE sessions SET writer = ?, updated = ?, meta = ? WHERE number = ?", row_update)
        elif writer != append.writer:
            execute("UPDATE sessions SET writer = ? WHERE number = ?", (append.writer, number))
        if append.title:
            execute("UPDATE sessions SET title = ? WHERE number = ? AND title = ''", (append.title, number))
        encoded = encode(append)
        for event, body in zip(append.events, encoded.events, strict=True):
            execute("INSERT INTO events VALUES (?, ?, ?)", (number, event.seq, body))
        self._put(number, encoded.rows)
        for key, value in append.turns.items():
            execute("INSERT OR REPLACE INTO turns VALUES (?, ?, ?)", (number, key, value))
        if append.keep_from:
            execute("DELETE FROM events WHERE session = ? AND seq < ?", (number, append.keep_from))
        return True
