"""A backup file: JSON Lines in gzip, whose checksum finds damage.

The first line gives the format's version. Each later one is a session or an identity's usage, and the last counts them.
"""

import gzip
import json
import os
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import TypeAdapter

from warmchat.errors import StartupError
from warmchat.protocol.messages import ROOT
from warmchat.store.documents import dump
from warmchat.store.interface import DayUsage, Meta, SessionKey
from warmchat.store.whole_session import WholeSession

FORMAT, VERSION = "warmchat.backup", 1
LONGEST_HEADER = 1024
COMPRESSION = 3  # higher levels take much longer, and save little more
DAMAGE = (gzip.BadGzipFile, EOFError, zlib.error, ValueError, TypeError, LookupError, RecursionError)


@dataclass(frozen=True, slots=True)
class OwnerUsage:
    owner: str
    days: list[DayUsage]


@dataclass(frozen=True, slots=True)
class _SessionLine:
    owner: str
    id: str
    title: str
    meta: Meta
    metadata: dict[str, Any]
    turns: dict[str, str]
    messages: list[Any]  # they are restored exactly as they were stored


Record = WholeSession | OwnerUsage
USAGE_LINE, SESSION_LINE = TypeAdapter(OwnerUsage), TypeAdapter(_SessionLine)


def _line_of(record: Record) -> dict[str, Any]:
    if isinstance(record, OwnerUsage):
        return {"usage": {"owner": record.owner, "days": [day._asdict() for day in record.days]}}
    fields = {"title": record.title, "meta": asdict(record.meta), "metadata": record.metadata, "turns": record.turns}
    return {"session": record.key._asdict() | fields | {"messages": record.messages}}


def _record_of(line: dict[str, Any]) -> Record:
    if "usage" in line:
        return USAGE_LINE.validate_python(line["usage"])
    session, seen = SESSION_LINE.validate_python(line["session"]), {ROOT}
    for message in session.messages:
        if message["parent"] not in seen or message["id"] in seen or not {"role", "content"} <= message.keys():
            raise ValueError("the messages are not a tree")
        seen.add(message["id"])
    if session.meta.head not in seen - {ROOT}:
        raise ValueError("the head is missing")
    key = SessionKey(session.owner, session.id)
    return WholeSession(key, session.title, session.meta, session.metadata, session.turns, session.messages)


def _version(lines: gzip.GzipFile) -> object:
    """None if the file does not begin as a backup does."""
    with suppress(*DAMAGE):
        header = json.loads(lines.readline(LONGEST_HEADER))
        return header["version"] if header["format"] == FORMAT else None
    return None


def _may_replace(path: Path) -> bool:
    if not path.is_file():
        return not path.exists()
    with gzip.GzipFile(path) as lines:
        return not path.stat().st_size or _version(lines) is not None


@contextmanager
def writing(path: Path) -> Iterator[Callable[[Record], None]]:
    """Yield a function that adds a record. The file appears once it is whole, and only its owner can read it."""
    if not _may_replace(path):
        raise StartupError(f"{path} exists and is not a backup, so it is not replaced: choose another name")
    descriptor, unfinished = tempfile.mkstemp(".part", f"{path.name}.", path.parent)
    count = 0
    try:
        with os.fdopen(descriptor, "wb") as file:
            with gzip.GzipFile("", "wb", COMPRESSION, file) as lines:

                def add(record: Record) -> None:
                    nonlocal count
                    lines.write(f"{dump(_line_of(record))}\n".encode())
                    count += 1

                lines.write(f"{dump({'format': FORMAT, 'version': VERSION})}\n".encode())
                yield add
                lines.write(f"{dump({'end': count})}\n".encode())
            file.flush()
            os.fsync(descriptor)
        Path(unfinished).replace(path)
    finally:
        Path(unfinished).unlink(missing_ok=True)


def records_in(file: BinaryIO) -> Iterator[Record]:
    """Read from the start. Damage may only show at the end, so read all of them once before using any."""
    file.seek(0)
    with gzip.GzipFile(mode="rb", fileobj=file) as lines:
        if (version := _version(lines)) is None:
            raise StartupError(f"{file.name} is not a file that warmchat backup wrote, or its start is damaged")
        if version != VERSION:
            raise StartupError(
                f"{file.name} has backup format {version}, and this version of warmchat reads {VERSION}: "
                "upgrade warmchat"
            )
        with suppress(*DAMAGE):  # the error is dropped, as it may quote a user's text
            for count, text in enumerate(lines):
                if (line := json.loads(text)) == {"end": count} and not lines.read(1):
                    return
                yield _record_of(line)
    raise StartupError(f"{file.name} is damaged or cut short")
