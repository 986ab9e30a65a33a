"""A digest of a model's content, which is the same on every machine and in every folder."""

import hashlib
import logging
import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import xxhash

from warmchat.errors import StartupError, first_line

log = logging.getLogger(__name__)

LENGTH = 24
# File times can be this coarse. A file that changed more recently could change again and keep its times.
SETTLE_SECONDS = 2


def fingerprint_files(paths: Iterable[Path], cache_dir: Path | None) -> str:
    """A digest of the files' contents, in order. Each file's hash is remembered under `cache_dir`, if given."""
    digest = hashlib.sha256()
    for path in paths:
        try:
            digest.update((_remembered_hash(path, cache_dir) if cache_dir else _hash_file(path)).encode())
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from error
    return digest.hexdigest()[:LENGTH]


def file_version(status: os.stat_result) -> str:
    """The change time also moves when a tool rewrites a file and restores its modification time."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def has_settled(status: os.stat_result) -> bool:
    """Whether any further change is sure to give the file another version."""
    changed = status.st_mtime if sys.platform == "win32" else status.st_ctime  # there, the latter is its creation
    return time.time() - changed >= SETTLE_SECONDS


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # it keeps up with the disk, unlike SHA-256


def _remembered_hash(path: Path, cache_dir: Path) -> str:
    """A record holds the file's version and then its hash, so one that is cut short or outdated never matches."""
    status = path.stat()
    version = file_version(status)
    record = cache_dir / "hashes" / xxhash.xxh3_128_hexdigest(os.fsencode(path.resolve()))
    with suppress(OSError, ValueError):
        recorded_version, recorded_hash, _ = record.read_text().split("\n")
        if recorded_version == version:
            return recorded_hash
    is_settled = has_settled(status)
    content_hash = _hash_file(path)
    if is_settled:
        try:
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(f"{version}\n{content_hash}\n")
        except OSError as error:
            log.debug("%s will be hashed again at the next start: %s", path, first_line(error))
    return content_hash
