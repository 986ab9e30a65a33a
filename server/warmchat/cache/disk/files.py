"""Pages on disk, as `kv/v1-KEY/SESSION/DIGEST`.

A page that several sessions use is one file with a hard link in each one's folder. So removing a session's folder
frees what only it held, whichever process does it and whatever model it runs.

Replicas may share the folder. A file's time of change is its stamp: the replica that uses a page stamps it, and none
evicts a page that has been stamped since it last looked.
"""

import hashlib
import os
import secrets
import shutil
import stat
import struct
import time
from array import array
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from warmchat.cache.interface import NO_SESSION, Bytes
from warmchat.cache.prefix import LIFETIME, Node, chain

FORMAT = 1  # also in the folder's name, so each version only ever opens its own files
MAGIC = b"WCKV"
HEADER = struct.Struct(
    "<4sI16s16sIIQ"
)  # magic, format, key, parent, depth, token count, checksum; tokens and KV follow
NOBODY = "_"  # the folder of NO_SESSION
UNFINISHED = ".part"
ABANDONED_SECONDS = 3600  # a younger unfinished file may be a live replica's


@dataclass(slots=True, eq=False)
class Filed(Node):
    """A page that may have a file."""

    stamp: int = 0  # the file's, when it was last seen or set here


def remove_session(cache_dir: Path, session: str) -> None:
    """Remove a session's pages for every model."""
    for folder in (cache_dir / "kv").glob(f"v{FORMAT}-*/{session}"):
        shutil.rmtree(folder, ignore_errors=True)


def _private_folder(folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.stat()
    if os.name == "posix" and status.st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    if stat.S_IMODE(status.st_mode) & 0o077:
        folder.chmod(0o700)


class PageFiles:
    """Any file may vanish or be damaged at any time. Methods that write raise `OSError`."""

    def __init__(self, cache_dir: Path, identity: str, page_bytes: int) -> None:
        """`identity` names the exact model, precision, runner and page layout."""
        self._key = hashlib.blake2b(identity.encode(), digest_size=16).digest()
        self._page_bytes = page_bytes
        self.folder = cache_dir / "kv" / f"v{FORMAT}-{self._key.hex()}"
        cache_dir.mkdir(parents=True, exist_ok=True)
        _private_folder(self.folder.parent)
        _private_folder(self.folder)

    def scan(self) -> list[Filed]:
        """The pages on disk, the next to evict first. Whatever else lies in our folder is removed."""
        nodes: dict[str, Filed] = {}
        for folder in self.folder.parent.glob(f"v{FORMAT}-*/*/"):
            with suppress(OSError):
                used = folder.stat().st_mtime
                if time.time() - used > LIFETIME:  # also of models that are no longer served
                    shutil.rmtree(folder)
                elif folder.parent == self.folder:
                    self._scan_session(folder, used, nodes)
        return sorted(nodes.values(), key=lambda node: (node.used, -node.depth))

    def write(self, node: Node, session: str, data: Bytes) -> None:
        path = self._path(node, session, create=True)
        header = HEADER.pack(MAGIC, FORMAT, self._key, node.parent, node.depth, len(node.tokens), _checksum(node, data))
        unfinished = path.with_name(secrets.token_hex(8) + UNFINISHED)
        try:
            with open(unfinished, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(header + array("i", node.tokens).tobytes())
                file.write(data.data)
            unfinished.replace(path)  # no fsync: after a power cut the checksum tells
        finally:
            unfinished.unlink(missing_ok=True)

    def share(self, node: Node, holders: Iterable[str], session: str) -> None:
        """Without hard links the page goes with its first session, which costs only time."""
        for holder in holders:
            with suppress(OSError):
                self._path(node, session, create=True).hardlink_to(self._path(node, holder))
                return

    def read(self, node: Node, holders: Iterable[str]) -> Bytes | None:
        data = np.empty(self._page_bytes, np.uint8)
        for holder in holders:
            with suppress(OSError, struct.error), self._path(node, holder).open("rb", buffering=0) as file:
                magic, version, key, *_, checksum = HEADER.unpack(file.read(HEADER.size))
                file.seek(4 * len(node.tokens), os.SEEK_CUR)
                is_ours = (magic, version, key) == (MAGIC, FORMAT, self._key)
                if is_ours and file.readinto(data.data) == len(data) and checksum == _checksum(node, data):
                    return data
        return None

    def stamp_of(self, node: Node, holder: str) -> int:
        """0 if there is no such file."""
        try:
            return self._path(node, holder).stat().st_mtime_ns
        except OSError:
            return 0

    def stamp(self, page: Filed, holders: Iterable[str]) -> None:
        """Make it this process's to evict."""
        now = time.time_ns()
        for holder in holders:
            with suppress(OSError):
                os.utime(self._path(page, holder), ns=(now, now))
            page.stamp = max(page.stamp, self.stamp_of(page, holder))  # a volume may round times, or set its own

    def remove(self, page: Filed, holders: Iterable[str]) -> None:
        """Unless another replica has stamped it since."""
        for holder in holders:
            if self.stamp_of(page, holder) <= page.stamp:
                with suppress(OSError):
                    self._path(page, holder).unlink()
                    self._path(page, holder).parent.rmdir()  # if that was its last

    def remove_session(self, session: str) -> None:
        shutil.rmtree(self.folder / (session or NOBODY), ignore_errors=True)

    def _path(self, node: Node, session: str, *, create: bool = False) -> Path:
        folder = self.folder / (session or NOBODY)
        if create and not folder.exists():
            for level in (self.folder.parent, self.folder, folder):  # the cache may be emptied while we run
                level.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder / node.digest.hex()

    def _scan_session(self, folder: Path, used: float, nodes: dict[str, Filed]) -> None:
        for path in folder.iterdir():
            with suppress(OSError):
                status = path.stat()
                if node := nodes.get(path.name) or self._describe(path):
                    nodes[path.name] = node
                    node.sessions.add(NO_SESSION if folder.name == NOBODY else folder.name)
                    node.stamp = max(node.stamp, status.st_mtime_ns)
                    node.used = max(node.used, used)
                elif path.suffix != UNFINISHED or time.time() - status.st_mtime > ABANDONED_SECONDS:
                    path.unlink()

    def _describe(self, path: Path) -> Filed | None:
        with suppress(OSError, struct.error, ValueError), path.open("rb", buffering=0) as file:
            magic, version, key, parent, depth, count, _ = HEADER.unpack(file.read(HEADER.size))
            size = HEADER.size + 4 * count + self._page_bytes
            if (magic, version, key, size) == (MAGIC, FORMAT, self._key, os.fstat(file.fileno()).st_size):
                tokens = array("i", file.read(4 * count)).tolist()
                if (digest := chain(parent, tokens)).hex() == path.name:
                    return Filed(parent, tokens, digest, depth, used=0)
        return None


def _checksum(node: Node, data: Bytes) -> int:
    """Seeded with the digest, so that a sound file under the wrong name fails too."""
    return xxhash.xxh3_64_intdigest(data.data, seed=int.from_bytes(node.digest[:8], "little"))
