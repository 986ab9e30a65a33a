"""The SQLite file: its schema and its queries. The caller must run all queries on one thread."""

import json
import sqlite3
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from warmchat.store.documents import FORMAT, check_format, dump, dump_event, dump_meta, load_event, load_meta
from warmchat.store.interface import Append, Event, SessionKey, Stored, Summary

SCHEMA = f"""
BEGIN;
CREATE TABLE sessions (
    number INTEGER PRIMARY KEY, owner TEXT NOT NULL, id TEXT NOT NULL, writer TEXT NOT NULL,
    title TEXT NOT NULL, created REAL NOT NULL, updated REAL NOT NULL, meta TEXT NOT NULL,
    UNIQUE (owner, id)
);
CREATE INDEX sessions_by_owner ON sessions (owner, updated, id);
CREATE INDEX sessions_by_age ON sessions (updated);
CREATE TABLE messages (
    place INTEGER PRIMARY KEY, session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    id TEXT NOT NULL, body TEXT NOT NULL,
    UNIQUE (session, id)
);
CREATE TABLE events (
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE, seq INTEGER NOT NULL, body TEXT NOT NULL,
    PRIMARY KEY (session, seq)
) WITHOUT ROWID;
CREATE TABLE turns (
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE, key TEXT NOT NULL, value TEXT NOT NULL,
    PRIMARY KEY (session, key)
) WITHOUT ROWID;
PRAGMA user_version = {FORMAT};
COMMIT;
"""
THE_SESSION = "owner = ? AND id = ?"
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
        if not path.exists():
            path.touch(mode=0o600)
        # Check the format on a read-only connection: even closing a writable one could change a newer version's file.
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as reader:
            (version,) = reader.execute("PRAGMA user_version").fetchone()
        check_format(version or FORMAT, str(path))
        self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False, timeout=2)
        for pragma in ("journal_mode = WAL", "synchronous = NORMAL", "foreign_keys = ON", "secure_delete = ON"):
            self._db.execute(f"PRAGMA {pragma}")
        if not version:
            self._db.executescript(SCHEMA)

    def append(self, batch: Sequence[Append]) -> list[bool]:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            inserted = self._insert_deltas(batch)
            return [append.key in inserted or self._apply(append) for append in batch]

    def load(self, key: SessionKey) -> Stored | None:
        row = self._db.execute(f"SELECT number, title, meta FROM sessions WHERE {THE_SESSION}", key).fetchone()
        if row is None:
            return None
        number, title, meta = row
        messages = self._db.execute("SELECT body FROM messages WHERE session = ? ORDER BY place", (number,)).fetchall()
        turns = dict(self._db.execute("SELECT key, value FROM turns WHERE session = ?", (number,)))
        return Stored(title, load_meta(meta), [json.loads(body) for (body,) in messages], turns, self.events(key, 0))

    def events(self, key: SessionKey, after: int) -> list[Event]:
        query = (
            f"SELECT body FROM events JOIN sessions ON session = number WHERE {THE_SESSION} AND seq > ? ORDER BY seq"
        )
        return [load_event(body) for (body,) in self._db.execute(query, (*key, after))]

    def summaries(self, owner: str, before: tuple[float, str] | None, limit: int) -> list[Summary]:
        rows = self._db.execute(
            "SELECT id, title, created, updated FROM sessions WHERE owner = ? AND (updated, id) < (?, ?)"
            " ORDER BY updated DESC, id DESC LIMIT ?",
            (owner, *(before or (float("inf"), "")), limit),
        )
        return [Summary(*row) for row in rows]

    def unused_since(self, time: float, limit: int) -> list[SessionKey]:
        query = "SELECT owner, id FROM sessions WHERE updated < ? ORDER BY updated LIMIT ?"
        return [SessionKey(*row) for row in self._db.execute(query, (time, limit))]

    def rename(self, key: SessionKey, title: str) -> bool:
        return self._db.execute(f"UPDATE sessions SET title = ? WHERE {THE_SESSION}", (title, *key)).rowcount > 0

    def delete(self, key: SessionKey, at: int | None) -> bool:
        if at is not None and self.events(key, at):
            return False
        deleted = self._db.execute(f"DELETE FROM sessions WHERE {THE_SESSION}", key).rowcount > 0
        if deleted:
            # Truncate the write-ahead log, which would otherwise keep the deleted text.
            with suppress(sqlite3.OperationalError):
                self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return deleted

    def check(self) -> None:
        self._db.execute(f"PRAGMA user_version = {FORMAT}")

    def close(self) -> None:
        self._db.close()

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
            number = execute("INSERT INTO sessions VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid
        elif meta:
            row_update = (append.writer, meta.updated, dump_meta(meta), number)
            execute("UPDATE sessions SET writer = ?, updated = ?, meta = ? WHERE number = ?", row_update)
        elif writer != append.writer:
            execute("UPDATE sessions SET writer = ? WHERE number = ?", (append.writer, number))
        if append.title:
            execute("UPDATE sessions SET title = ? WHERE number = ? AND title = ''", (append.title, number))
        for event in append.events:
            execute("INSERT INTO events VALUES (?, ?, ?)", (number, event.seq, dump_event(event)))
        for message in append.messages:
            execute(
                "INSERT INTO messages VALUES (NULL, ?1, ?2, ?3) ON CONFLICT (session, id) DO UPDATE SET body = ?3",
                (number, message["id"], dump(message)),
            )
        for key, value in append.turns.items():
            execute("INSERT OR REPLACE INTO turns VALUES (?, ?, ?)", (number, key, value))
        if append.keep_from:
            execute("DELETE FROM events WHERE session = ? AND seq < ?", (number, append.keep_from))
        return True
