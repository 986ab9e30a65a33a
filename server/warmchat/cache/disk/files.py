"""Pages on disk, as `kv/v2-MODEL/SESSION/NAME`.

A file holds a short header and the encrypted KV, and no tokens. Its name and its key follow from the page's digest
(see `cipher.py`), so only a prompt that begins with the page's text can find it or read it.

A page that several sessions use is one file with a hard link in each one's folder. So removing a session's folder
frees the pages that no other session uses, whichever process does it and whatever model it runs.

Replicas may share the folder. A file's modification time is called its stamp. A replica stamps the pages that it
uses, and does not delete a file that another has stamped since. It holds the lowest free replica number, by a lock
file, and writes that into its files. At its start it counts only the files with that number against its budget.
"""

import hashlib
import itertools
import logging
import os
import re
import secrets
import shutil
import stat
import struct
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout

from warmchat.cache.disk.cipher import OVERHEAD_BYTES, file_key, file_name, read_encrypted, write_encrypted
from warmchat.cache.prefix import LIFETIME, LIFETIME_WITHOUT_SESSION, Node
from warmchat.cache.types import NO_SESSION, Bytes

log = logging.getLogger(__name__)

FORMAT = 2  # also in the folder's name, so each version only ever opens its own files
MAGIC = b"WCKV"
HEADER = struct.Struct("<4sI16sIH")  # magic, format, the model's key, depth and replica
MODEL_FOLDER = re.compile(r"v(\d+)-[0-9a-f]+")  # of any format
NO_SESSION_FOLDER = "_"
UNFINISHED_SUFFIX = ".part"
ABANDONED_SECONDS = 3600  # a live replica may still be writing a younger unfinished file


@dataclass(slots=True, eq=False)
class DiskPage(Node):
    """A page that may have a file. If only its file is known, its `parent`, `tokens` and `digest` are empty."""

    name: str = ""  # its file's
    stamp: int = 0  # the file's, in nanoseconds, as this process last saw or set it
    replica: int = 0  # the number of the one that wrote it


def remove_session(cache_dir: Path, session: str) -> None:
    """Remove a session's pages for every model."""
    for folder in _model_folders(cache_dir):
        _remove_session_folder(folder / session)


def remove_other_formats(cache_dir: Path) -> None:
    """Remove every model's KV files that this version cannot read. Those of format 1 hold plain token ids."""
    for folder, version in _model_folders(cache_dir).items():
        if version != FORMAT:
            shutil.rmtree(folder, ignore_errors=True)
            if os.path.lexists(folder):
                log.warning("Could not remove %s, which holds KV files of another format. Delete it by hand.", folder)


def remove_expired(cache_dir: Path) -> None:
    """Remove the expired files of every model, also of those that are no longer served."""
    for folder in (cache_dir / "kv").glob(f"v{FORMAT}-*/*/"):
        with suppress(OSError):
            _remove_expired_in(folder)


def _model_folders(cache_dir: Path) -> dict[Path, int]:
    """Each with its format."""
    try:
        folders = list((cache_dir / "kv").iterdir())
    except OSError:
        return {}
    return {folder: int(match[1]) for folder in folders if (match := MODEL_FOLDER.fullmatch(folder.name))}


def _remove_session_folder(folder: Path) -> None:
    """Remove the folder, and the links to its files that only requests without a session have."""
    with suppress(OSError):
        for path in folder.iterdir():
            with suppress(OSError):
                link = folder.with_name(NO_SESSION_FOLDER) / path.name
                own_links = 2 if link.samefile(path) else 1
                if link.stat().st_nlink == own_links:
                    link.unlink()
    shutil.rmtree(folder, ignore_errors=True)


def _make_private_folder(folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.stat()
    if os.name == "posix" and status.st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    if stat.S_IMODE(status.st_mode) & 0o077:
        folder.chmod(0o700)


def _take_replica_number(cache_dir: Path, name: str) -> tuple[int, BaseFileLock]:
    _make_private_folder(locks := cache_dir / "kv-replicas")
    for number in itertools.count():
        lock = FileLock(locks / f"{name}.{number}", thread_local=False)
        with suppress(Timeout):
            lock.acquire(blocking=False)
            break
    return number, lock


def _remove_expired_in(folder: Path) -> None:
    """A file's stamp is when it was last used."""
    oldest = time.time() - (LIFETIME_WITHOUT_SESSION if folder.name == NO_SESSION_FOLDER else LIFETIME)
    for path in folder.iterdir():
        with suppress(OSError):
            if path.stat().st_mtime < oldest:
                path.unlink()
    with suppress(OSError):
        folder.rmdir()  # if that was its last file


class PageFiles:
    """Any file may vanish or be damaged at any time. Methods that write raise `OSError`."""

    def __init__(self, cache_dir: Path, identity: str, page_bytes: int) -> None:
        """`identity` names the exact model, precision, runner and page layout."""
        self._key = hashlib.blake2b(identity.encode(), digest_size=16).digest()
        self._cache_dir, self._page_bytes = cache_dir, page_bytes
        self.folder = cache_dir / "kv" / f"v{FORMAT}-{self._key.hex()}"
        cache_dir.mkdir(parents=True, exist_ok=True)
        _make_private_folder(self.folder.parent)
        _make_private_folder(self.folder)
        self._replica, self._lock = _take_replica_number(cache_dir, self.folder.name)

    def close(self) -> None:
        self._lock.release()

    def name_of(self, digest: bytes) -> str:
        return file_name(self._key, digest)

    def scan(self) -> list[DiskPage]:
        """This replica's files, the next to evict first. Stray and expired files are removed."""
        nodes: dict[str, DiskPage] = {}
        remove_expired(self._cache_dir)
        for folder in self.folder.glob("*/"):
            with suppress(OSError):
                self._scan_session(folder, nodes)
        own = [node for node in nodes.values() if node.replica == self._replica]
        # The pages of one turn are stamped one after another, and must be evicted from the last to the first.
        session_used: dict[str, float] = {}
        for node in own:
            for session in node.sessions:
                session_used[session] = max(session_used.get(session, 0), node.last_used)
        return sorted(own, key=lambda node: (max(map(session_used.__getitem__, node.sessions)), -node.depth))

    def write(self, page: DiskPage, session: str, data: Bytes) -> None:
        path = self._path(page, session, create=True)
        header = HEADER.pack(MAGIC, FORMAT, self._key, page.depth, self._replica)
        unfinished = path.with_name(secrets.token_hex(8) + UNFINISHED_SUFFIX)
        try:
            with open(unfinished, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(header)
                write_encrypted(file, file_key(self._key, page.digest), header, data)
            unfinished.replace(path)  # no fsync: the cipher's tag catches a file that a power cut has damaged
        finally:
            unfinished.unlink(missing_ok=True)

    def share(self, page: DiskPage, sessions: Iterable[str], new_session: str) -> None:
        """Link the file that one of `sessions` has into the folder of `new_session`.

        On a file system without hard links the page is deleted with its first session, which costs only time.
        """
        for session in sessions:
            with suppress(OSError):
                self._path(page, new_session, create=True).hardlink_to(self._path(page, session))
                return

    def read(self, page: DiskPage, sessions: Iterable[str], into: Bytes | None = None) -> Bytes | None:
        """The KV from the first of these sessions' files that is intact. It is put in `into`, if that is given."""
        key, data = file_key(self._key, page.digest), np.empty(self._page_bytes, np.uint8) if into is None else into
        for session in sessions:
            with suppress(OSError), self._path(page, session).open("rb", buffering=0) as file:
                if read_encrypted(file, key, file.read(HEADER.size), data):
                    return data
        return None

    def find(self, node: Node) -> DiskPage | None:
        """This page's file in its sessions' folders, whoever wrote it. The result holds nothing of the text."""
        page = DiskPage(b"", [], b"", node.depth, set(node.sessions), name=self.name_of(node.digest))
        page.stamp = max(self.stamp_of(page, session) for session in page.sessions)
        return page if page.stamp else None

    def stamp_of(self, page: DiskPage, session: str) -> int:
        """0 if there is no such file."""
        try:
            return self._path(page, session).stat().st_mtime_ns
        except OSError:
            return 0

    def stamp(self, page: DiskPage, sessions: Iterable[str]) -> None:
        """Mark the page as last used by this process, which may then delete it."""
        now = time.time_ns()
        for session in sessions:
            with suppress(OSError):
                os.utime(self._path(page, session), ns=(now, now))
            page.stamp = max(page.stamp, self.stamp_of(page, session))  # a volume may round times, or set its own

    def remove(self, page: DiskPage, sessions: Iterable[str]) -> None:
        """Delete its files, unless another replica has stamped them since."""
        for session in sessions:
            if self.stamp_of(page, session) <= page.stamp:
                with suppress(OSError):
                    self._path(page, session).unlink()
                    self._path(page, session).parent.rmdir()  # fails unless that was the session's last page

    def remove_session(self, session: str) -> None:
        _remove_session_folder(self.folder / (session or NO_SESSION_FOLDER))

    def _path(self, page: DiskPage, session: str, *, create: bool = False) -> Path:
        folder = self.folder / (session or NO_SESSION_FOLDER)
        if create and not folder.exists():
            for level in (self.folder.parent, self.folder, folder):  # the cache may be emptied while we run
                level.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder / page.name

    def _scan_session(self, folder: Path, nodes: dict[str, DiskPage]) -> None:
        for path in folder.iterdir():
            with suppress(OSError):
                status = path.stat()
                if not path.suffix and (node := nodes.get(path.name) or self._read_header(path)):
                    nodes[path.name] = node
                    node.sessions.add(NO_SESSION if folder.name == NO_SESSION_FOLDER else folder.name)
                    node.stamp = max(node.stamp, status.st_mtime_ns)
                    node.last_used = max(node.last_used, status.st_mtime)
                elif path.suffix != UNFINISHED_SUFFIX or time.time() - status.st_mtime > ABANDONED_SECONDS:
                    path.unlink()

    def _read_header(self, path: Path) -> DiskPage | None:
        """None unless the header and the size fit a page of this model. Only `read` can tell whether it is intact."""
        with suppress(OSError, struct.error), path.open("rb", buffering=0) as file:
            magic, version, key, depth, replica = HEADER.unpack(file.read(HEADER.size))
            size = HEADER.size + OVERHEAD_BYTES + self._page_bytes
            if (magic, version, key, size) == (MAGIC, FORMAT, self._key, os.fstat(file.fileno()).st_size):
                return DiskPage(b"", [], b"", depth, last_used=0, name=path.name, replica=replica)
        return None
