"""The queries that write to the SQLite file. The caller must run them all on one thread."""

import sqlite3
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, takewhile
from pathlib import Path

from warmchat.store.documents import FORMAT, check_format, dump, dump_event, dump_meta, encode
from warmchat.store.interface import Append, SessionKey
from warmchat.store.sqlite import schema
from warmchat.store.sqlite.reader import KEEP_BAD_BYTES, THE_SESSION, Reader
from warmchat.store.sqlite.reserve import Reserve

# The owner of a deleted session whose rows are still to be erased. A blob equals no identity's name.
NOBODY = "x''"
BUSY_SECONDS = 2
# The writer itself checkpoints only if `Checkpointer` falls this far behind. On a full disk, the reserve must make up
# for what is still in the log.
MAX_LOG_PAGES = 3000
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


def _is_only_an_event(append: Append) -> bool:
    others = append.claim, append.title, append.meta, append.messages, append.turns, append.keep_from
    return len(append.events) == 1 and not any(others)


class Database:
    def __init__(self, path: Path) -> None:
        self._reserve = Reserve(path.parent)
        if not path.exists():
            path.touch(mode=0o600)
        # Check the format on a read-only connection: even closing a writable one could change a newer version's file.
        version = Reader(path).format()
        check_format(version or FORMAT, str(path))
        self._reserve.release()  # the disk may be full, and opening writes to it
        self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False, timeout=BUSY_SECONDS)
        self._db.text_factory = KEEP_BAD_BYTES
        for pragma in ("journal_mode = WAL", "synchronous = NORMAL", "foreign_keys = ON", "secure_delete = ON"):
            self._db.execute(f"PRAGMA {pragma}")
        self._db.execute(f"PRAGMA wal_autocheckpoint = {MAX_LOG_PAGES}")
        schema.upgrade(self._db, version)
        with suppress(sqlite3.OperationalError):  # on a full disk, these wait for a later start
            while self.purge():  # a kill may have interrupted a deletion
                pass
            schema.give_events_rowids(self._db)
            schema.index_messages(self._db)
        self._reserve.fill()

    def append(self, batch: Sequence[Append]) -> list[bool]:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            inserted = self._insert_deltas(batch)
            return [append.key in inserted or self._apply(append) for append in batch]

    def rename(self, key: SessionKey, title: str) -> bool:
        return self._db.execute(f"UPDATE sessions SET title = ? WHERE {THE_SESSION}", (title, *key)).rowcount > 0

    def set_metadata(self, key: SessionKey, metadata: str) -> None:
        self._db.execute(f"UPDATE sessions SET metadata = ? WHERE {THE_SESSION}", (metadata, *key))

    def delete(self, key: SessionKey, at: int | None) -> bool:
        """Make the session unreachable. `purge` then erases it."""
        is_unchanged = "? IS NULL OR ? >= (SELECT max(seq) FROM events WHERE session = number)"
        query = f"UPDATE sessions SET owner = {NOBODY}, id = number WHERE {THE_SESSION} AND ({is_unchanged})"
        return self._with_reserve(query, *key, at, at) > 0

    def purge(self) -> bool:
        """Erase some of the deleted sessions' rows, and return whether there may be more."""
        found = self._db.execute(f"SELECT number FROM sessions WHERE owner = {NOBODY}").fetchone()
        if not found:
            return False
        for table, column in (("messages", "id"), ("words", "id"), ("events", "seq")):
            some = f"SELECT {column} FROM {table} WHERE session = ?1 ORDER BY {column} LIMIT ?2"
            query = f"DELETE FROM {table} WHERE session = ?1 AND {column} IN ({some})"
            if self._with_reserve(query, *found, self._rows_to_purge(table, column, *found)):
                return True
        self._with_reserve("DELETE FROM sessions WHERE number = ?", *found)
        self.truncate_log()  # which would otherwise keep the deleted text
        self._reserve.fill()
        return True

    def check(self) -> None:
        self._db.execute(f"PRAGMA user_version = {FORMAT}")

    def close(self) -> None:
        self._reserve.release()
        self._db.close()

    def _rows_to_purge(self, table: str, column: str, session: int) -> int:
        """How many of the first rows come to about `PURGE_BYTES`."""
        query = f"SELECT length(CAST(body AS BLOB)) FROM {table} WHERE session = ? ORDER BY {column} LIMIT 1000"
        sizes = accumulate(size for (size,) in self._db.execute(query, [session]))
        return 1 + sum(1 for _ in takewhile(lambda total: total < PURGE_BYTES, sizes))

    def _with_reserve(self, query: str, *values: object) -> int:
        """Run a query that must work on a full disk too, and return how many rows it changed."""
        try:
            return self._db.execute(query, values).rowcount
        except sqlite3.OperationalError:
            self._reserve.release()
            self.truncate_log()
            return self._db.execute(query, values).rowcount

    def truncate_log(self) -> None:
        deadline = time.monotonic() + BUSY_SECONDS
        with suppress(sqlite3.OperationalError):
            # SQLite waits for readers, but not for another checkpoint.
            while self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0] and time.monotonic() < deadline:
                time.sleep(0.005)

    def _insert_deltas(self, batch: Sequence[Append]) -> set[SessionKey]:
        """Insert the running replies' deltas, and return their sessions if all of them applied.

        It is one statement because each hands the GIL over and back, which costs more than its work. If one is refused,
        `_apply` takes the others for retries.
        """
        appends_of = Counter(append.key for append in batch)
        deltas = [append for append in batch if appends_of[append.key] == 1 and _is_only_an_event(append)]
        if len(deltas) < 2:
            return set()
        rows = [(*each.key, each.writer, each.after, dump_event(each.events[0])) for each in deltas]
        if self._db.execute(INSERT_DELTAS, (dump(rows),)).rowcount == len(deltas):
            return {append.key for append in deltas}
        return set()

    def _apply(self, append: Append) -> bool:
        execute, meta = self._db.execute, append.meta
        number, writer, last = execute(
            f"SELECT number, writer, (SELECT max(seq) FROM events WHERE session = number) FROM sessions"
            f" WHERE {THE_SESSION}",
            append.key,
        ).fetchone() or (None, None, 0)
        if append.events and writer == append.writer and last == append.events[-1].seq:
            return True
        if last != append.after or not (append.claim or writer == append.writer):
            return False
        if number is None:
            if not (meta and append.events):
                return False
            row = (*append.key, append.writer, append.title, meta.created, meta.updated, dump_meta(meta))
            number = execute("INSERT INTO sessions VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, NULL, NULL)", row).lastrowid
            assert number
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
        for name, body in encoded.messages:
            execute(
                "INSERT INTO messages VALUES (NULL, ?1, ?2, ?3) ON CONFLICT (session, id) DO UPDATE SET body = ?3",
                (number, name, body),
            )
        schema.put_words(self._db, number, encoded.words)
        for key, value in append.turns.items():
            execute("INSERT OR REPLACE INTO turns VALUES (?, ?, ?)", (number, key, value))
        if append.keep_from:
            execute("DELETE FROM events WHERE session = ? AND seq < ?", (number, append.keep_from))
        return True
