"""The queries that only read the SQLite file. Each has a connection of its own, so none holds up the writer."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from warmchat.protocol.messages import Message
from warmchat.store import bloom
from warmchat.store.documents import intact, load_event, load_message, load_metadata, load_session, load_title
from warmchat.store.interface import Event, Scanned, SessionKey, Stored, Summary

THE_SESSION = "owner = ? AND id = ?"
SCANNED_AT_ONCE = 500
SUMMARY = "SELECT id, title, created, updated, metadata FROM sessions"
# sqlite3's own error for a bad byte quotes the text, and fails the whole query.
KEEP_BAD_BYTES = partial(bytes.decode, errors="surrogateescape")


def _summary(row: tuple[str, str, float, float, str | None]) -> Summary:
    session_id, title, created, updated, metadata = row
    return Summary(session_id, load_title(title), created, updated, load_metadata(metadata))


class Reader:
    """Any thread may call its methods."""

    def __init__(self, path: Path) -> None:
        self._uri = f"{path.resolve().as_uri()}?mode=ro"

    def format(self) -> int:
        with self._connect() as db:
            return int(db.execute("PRAGMA user_version").fetchone()[0])

    def load(self, key: SessionKey) -> Stored | None:
        with self._connect() as db:
            db.execute("BEGIN")
            row = db.execute(f"SELECT number, title, meta, metadata FROM sessions WHERE {THE_SESSION}", key).fetchone()
            if row is None:
                return None
            number, title, meta, metadata = row
            messages = db.execute("SELECT id, body FROM messages WHERE session = ? ORDER BY place", [number]).fetchall()
            turns = dict(db.execute("SELECT key, value FROM turns WHERE session = ?", [number]))
            events = [
                body for (body,) in db.execute("SELECT body FROM events WHERE session = ? ORDER BY seq", [number])
            ]
        return load_session(title, meta, messages, turns, events, metadata)

    def events(self, key: SessionKey, after: int) -> list[Event]:
        query = (
            f"SELECT body FROM events JOIN sessions ON session = number WHERE {THE_SESSION} AND seq > ? ORDER BY seq"
        )
        with self._connect() as db:
            return [load_event(body) for (body,) in db.execute(query, (*key, after))]

    def summary(self, key: SessionKey) -> Summary | None:
        with self._connect() as db:
            return next(map(_summary, db.execute(f"{SUMMARY} WHERE {THE_SESSION}", key)), None)

    def summaries(self, owner: str, before: tuple[float, str] | None, limit: int) -> list[Summary]:
        query = f"{SUMMARY} WHERE owner = ? AND (updated, id) < (?, ?) ORDER BY updated DESC, id DESC LIMIT ?"
        with self._connect() as db:
            return list(map(_summary, db.execute(query, (owner, *(before or (float("inf"), "")), limit))))

    def scan(self, owner: str, before: tuple[float, str] | None, words: Sequence[str]) -> list[Scanned]:
        has = [f"(instr(body, ?{number}) > 0)" for number in range(4, 4 + len(words))]
        has_all = " AND ".join(f"EXISTS (SELECT 1 FROM words WHERE session = number AND {each})" for each in has)
        best = f"SELECT id FROM words WHERE session = number ORDER BY {' + '.join(has)} DESC, id LIMIT 1"
        query = (
            f"SELECT id, title, updated, CASE WHEN may_match(CAST(bloom AS BLOB)) AND {has_all} THEN ({best}) END"
            f" FROM sessions WHERE owner = ?1 AND (updated, id) < (?2, ?3)"
            f" ORDER BY updated DESC, id DESC LIMIT {SCANNED_AT_ONCE}"
        )
        wanted = bloom.filter_of(words)
        with self._connect() as db:
            db.create_function("may_match", 1, lambda held: int.from_bytes(held or b"") & wanted == wanted)
            rows = db.execute(query, (owner, *(before or (float("inf"), "")), *map(str.encode, words))).fetchall()
        return [Scanned(name, load_title(title), updated, message) for name, title, updated, message in rows]

    def message(self, key: SessionKey, name: str) -> Message | None:
        query = (
            f"SELECT body FROM messages WHERE session = (SELECT number FROM sessions WHERE {THE_SESSION}) AND id = ?"
        )
        with self._connect() as db:
            return next((intact(load_message, body) for (body,) in db.execute(query, (*key, name))), None)

    def unused_since(self, time: float, limit: int) -> list[SessionKey]:
        query = "SELECT owner, id FROM sessions WHERE updated < ? AND typeof(owner) = 'text' ORDER BY updated LIMIT ?"
        with self._connect() as db:
            return [SessionKey(*row) for row in db.execute(query, (time, limit))]

    def _connect(self) -> closing[sqlite3.Connection]:
        db = sqlite3.connect(self._uri, uri=True, isolation_level=None)
        db.text_factory = KEEP_BAD_BYTES
        return closing(db)
