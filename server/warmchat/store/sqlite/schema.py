"""The SQLite file's tables, and the steps that bring an older file up to them. A kill in any step loses nothing."""

import itertools
import sqlite3
from collections.abc import Sequence

from warmchat.store.documents import intact, load_message
from warmchat.store.words import words_of

# Without rowids, every search of this table would read the whole of each large body that it passes.
EVENTS = """CREATE TABLE events (
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE, seq INTEGER NOT NULL, body TEXT NOT NULL,
    PRIMARY KEY (session, seq)
)"""

FORMAT_1 = f"""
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
{EVENTS};
CREATE TABLE turns (
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE, key TEXT NOT NULL, value TEXT NOT NULL,
    PRIMARY KEY (session, key)
) WITHOUT ROWID;
"""

# `unindexed` exists only until `index_messages` has given every older message its words.
FORMAT_2 = """
ALTER TABLE sessions ADD COLUMN metadata TEXT;
ALTER TABLE sessions ADD COLUMN bloom BLOB;
CREATE TABLE words (
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE, id TEXT NOT NULL, body BLOB NOT NULL,
    UNIQUE (session, id)
);
CREATE TABLE unindexed (after INTEGER NOT NULL);
INSERT INTO unindexed VALUES (0);
"""

# A session's messages whose place is above `after` are staged: `writer` has written them, but has not committed them.
# `bloom` is no longer used, and only SQLite 3.35 and later could drop it.
FORMAT_3 = """
UPDATE sessions SET bloom = NULL;
CREATE TABLE stagings (
    session INTEGER PRIMARY KEY REFERENCES sessions ON DELETE CASCADE,
    writer TEXT NOT NULL, after INTEGER NOT NULL, count INTEGER NOT NULL
);
"""

# Created at each start, because a file of format 3 may lack it.
USAGE = """CREATE TABLE IF NOT EXISTS usage (
    owner TEXT NOT NULL, day TEXT NOT NULL,
    prompt_tokens INTEGER NOT NULL, cached_tokens INTEGER NOT NULL, completion_tokens INTEGER NOT NULL,
    PRIMARY KEY (owner, day)
) WITHOUT ROWID"""

STEPS = (FORMAT_1, FORMAT_2, FORMAT_3)
ROWS_AT_ONCE = 32  # in one statement, as each statement hands the GIL over and back
INDEXED_BYTES = 4 << 20  # of messages in one transaction


def upgrade(db: sqlite3.Connection, version: int) -> None:
    """A new file has version 0."""
    if version < len(STEPS):
        db.executescript(f"BEGIN IMMEDIATE; {''.join(STEPS[version:])} PRAGMA user_version = {len(STEPS)}; COMMIT;")
    db.execute(USAGE)


def put_bodies(db: sqlite3.Connection, table: str, session: int, bodies: Sequence[tuple[str, str | bytes]]) -> None:
    """Add or replace rows of `messages` or `words`, each given as its id and its body."""
    start = 0
    while start < len(bodies):
        count = ROWS_AT_ONCE if len(bodies) - start >= ROWS_AT_ONCE else 1  # two shapes, as sqlite3 caches each
        db.execute(
            f"INSERT INTO {table} (session, id, body) VALUES {', '.join(['(?, ?, ?)'] * count)}"
            " ON CONFLICT (session, id) DO UPDATE SET body = excluded.body",
            list(itertools.chain.from_iterable((session, *each) for each in bodies[start : start + count])),
        )
        start += count


def index_messages(db: sqlite3.Connection) -> None:
    while db.execute("SELECT 1 FROM sqlite_master WHERE name = 'unindexed'").fetchone():
        with db:
            db.execute("BEGIN IMMEDIATE")
            _index_some(db)


def _index_some(db: sqlite3.Connection) -> None:
    read = 0
    query = "SELECT place, session, body FROM messages WHERE place > (SELECT after FROM unindexed) ORDER BY place"
    for place, session, body in (rows := db.execute(query)):
        if message := intact(load_message, body):
            put_bodies(db, "words", session, [(message["id"], words_of(message).encode())])
        if (read := read + len(body)) >= INDEXED_BYTES:
            rows.close()
            db.execute("UPDATE unindexed SET after = ?", [place])
            return
    db.execute("DROP TABLE unindexed")


def give_events_rowids(db: sqlite3.Connection) -> None:
    """Early files of format 1 have that table without them."""
    (definition,) = db.execute("SELECT sql FROM sqlite_master WHERE name = 'events'").fetchone()
    if "WITHOUT ROWID" in definition:
        with db:
            db.execute("BEGIN IMMEDIATE")
            db.execute("ALTER TABLE events RENAME TO old_events")
            db.execute(EVENTS)
            db.execute("INSERT INTO events SELECT * FROM old_events")
            db.execute("DROP TABLE old_events")
