"""The queries that only read the SQLite file. Each has a connection of its own, so none holds up the writer."""

import json
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from warmchat.protocol.messages import Message
from warmchat.store.documents import intact, load_event, load_message, load_metadata, load_session, load_title
from warmchat.store.interface import DayUsage, Event, Matches, Scanned, SessionKey, Stored, Summary

THE_SESSION = "owner = ? AND id = ?"
LAST_SEQ = "(SELECT max(seq) FROM events WHERE session = number)"
# A search reads in short transactions, because the log cannot be emptied during one.
SCANNED_SESSIONS, SCANNED_MESSAGES, SCANNED_BYTES = 500, 2000, 4 << 20
ASSISTANT = "CASE WHEN json_valid(meta) THEN json_extract(meta, '$.assistant') END"
SUMMARY = f"SELECT id, title, created, updated, metadata, {ASSISTANT} FROM sessions"
# sqlite3's own error for a bad byte quotes the text, and fails the whole query.
KEEP_BAD_BYTES = partial(bytes.decode, errors="surrogateescape")


def _summary(row: tuple[str, str, float, float, str | None, str | None]) -> Summary:
    session_id, title, created, updated, metadata, assistant = row
    return Summary(session_id, load_title(title), created, updated, load_metadata(metadata), assistant)


def _masks(db: sqlite3.Connection, words: Sequence[str], condition: str, *values: object) -> dict[int, dict[str, int]]:
    """`Matches.masks` by session, for the rows of `words` that meet a condition."""
    mask = " + ".join(f"(instr(body, ?) > 0) * {1 << bit}" for bit in range(len(words)))
    # The offset keeps SQLite from merging the two queries, which would compute each mask twice.
    rows = f"SELECT session, id, {mask} AS mask FROM words WHERE {condition} LIMIT -1 OFFSET 0"
    query = f"SELECT session, json_group_object(id, mask) FROM ({rows}) WHERE mask GROUP BY session"
    return {number: json.loads(masks) for number, masks in db.execute(query, (*map(str.encode, words), *values))}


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
            is_committed = "place <= coalesce((SELECT after FROM stagings WHERE session = ?1), place)"
            query = f"SELECT id, body FROM messages WHERE session = ?1 AND {is_committed} ORDER BY place"
            messages = db.execute(query, [number]).fetchall()
            turns = dict(db.execute("SELECT key, value FROM turns WHERE session = ?", [number]))
            events = [
                body for (body,) in db.execute("SELECT body FROM events WHERE session = ? ORDER BY seq", [number])
            ]
        return load_session(title, meta, messages, turns, events, metadata)

    def last_write(self, key: SessionKey) -> tuple[int, str] | None:
        with self._connect() as db:
            return next(db.execute(f"SELECT {LAST_SEQ}, writer FROM sessions WHERE {THE_SESSION}", key), None)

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
        size = "coalesce(CASE WHEN json_valid(meta) THEN json_extract(meta, '$.size') END, 0)"
        query = (
            f"SELECT number, id, title, updated, {size} FROM sessions WHERE owner = ? AND (updated, id) < (?, ?)"
            f" ORDER BY updated DESC, id DESC LIMIT {SCANNED_SESSIONS}"
        )
        sessions, short, budget, read = [], set(), SCANNED_BYTES // len(words), 0
        with self._connect() as db:
            db.execute("BEGIN")
            for *session, session_size in db.execute(query, (owner, *(before or (float("inf"), "")))):
                sessions.append(session)
                if session_size <= budget:
                    short.add(session[0])
                    if (read := read + session_size) > budget:
                        break
            masks = _masks(db, words, "session IN (SELECT value FROM json_each(?))", json.dumps(list(short)))
        return [
            Scanned(name, load_title(title), updated, Matches(masks.get(number, {}), None if number in short else ""))
            for number, name, title, updated in sessions
        ]

    def scan_rest(self, key: SessionKey, words: Sequence[str], rest: str) -> Matches:
        """`rest` is the id of the last message that has been looked through."""
        following = f"session = (SELECT number FROM sessions WHERE {THE_SESSION}) AND id > ?"
        sizes = f"SELECT id, length(body) AS size FROM words WHERE {following} ORDER BY id LIMIT {SCANNED_MESSAGES}"
        totals = f"SELECT id, sum(size) OVER (ORDER BY id) - size AS earlier FROM ({sizes})"
        query = f"SELECT max(id) FROM ({totals}) WHERE earlier < ?"
        with self._connect() as db:
            (last,) = db.execute(query, (*key, rest, SCANNED_BYTES // len(words))).fetchone()
            masks = _masks(db, words, f"{following} AND id <= ?", *key, rest, last)
        return Matches(next(iter(masks.values()), {}), last)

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

    def usage(self, owner: str, since: str) -> list[DayUsage]:
        query = f"SELECT {', '.join(DayUsage._fields)} FROM usage WHERE owner = ? AND day >= ? ORDER BY day"
        with self._connect() as db:
            return [DayUsage(*row) for row in db.execute(query, (owner, since))]

    def usage_owners(self, after: str | None, limit: int) -> list[str]:
        query = (
            f"SELECT DISTINCT owner FROM usage WHERE owner {'>=' if after is None else '>'} ? ORDER BY owner LIMIT ?"
        )
        with self._connect() as db:
            return [owner for (owner,) in db.execute(query, (after or "", limit))]

    def _connect(self) -> closing[sqlite3.Connection]:
        db = sqlite3.connect(self._uri, uri=True, isolation_level=None)
        db.text_factory = KEEP_BAD_BYTES
        return closing(db)
