"""Finds and zeroes the old copies of rows that SQLite leaves inside its pages.

`secure_delete` overwrites a row where it is now. But when SQLite has earlier moved that row, to balance its b-tree,
the old bytes stayed in the unallocated space between a page's cell pointers and its cells. No SQL reaches that space,
and SQLite never reads it. The offsets here are from https://www.sqlite.org/fileformat2.html.
"""

import os
import time
from pathlib import Path

BTREE_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}  # by the page's first byte, which is its type
LOG_HEADER_BYTES, FRAME_HEADER_BYTES = 32, 24
READ_PAGES = 256  # in one read


class StaleBytes:
    """One thread at a time may use it."""

    def __init__(self, path: Path, log: Path) -> None:
        # Closing any descriptor of a file drops the process's POSIX locks on it, so this one must outlive SQLite's.
        self._file, self._log = path.open("r+b", buffering=0), log
        self.pages: set[int] = set()  # the numbers of those that may have stale bytes
        self._next_page: int | None = 1  # to inspect in the database, or None once all have been
        self._log_salt, self._inspected_frames = b"", 0

    def inspect_some_pages(self) -> bool:
        """Go on through the database, which earlier servers have written, and return whether there is more."""
        if self._next_page is None:
            return False
        size = self._page_size()
        data = self._read((self._next_page - 1) * size, READ_PAGES * size)
        for index in range(len(data) // size):
            if _stale_range(data, index * size, size):
                self.pages.add(self._next_page + index)
        self._next_page = self._next_page + READ_PAGES if len(data) == READ_PAGES * size else None
        return True

    def inspect_log(self, frames: int) -> None:
        """Inspect the log's first frames. The caller must keep the log from starting again meanwhile."""
        with self._log.open("rb") as log:
            header = log.read(LOG_HEADER_BYTES)
            if header[16:24] != self._log_salt:  # it changes when the log starts again
                self._log_salt, self._inspected_frames = header[16:24], 0
            size = int.from_bytes(header[8:12])
            frame_size = FRAME_HEADER_BYTES + size
            log.seek(LOG_HEADER_BYTES + self._inspected_frames * frame_size)
            while (count := min(READ_PAGES, frames - self._inspected_frames)) > 0:
                data = log.read(count * frame_size)
                for start in range(0, len(data) - frame_size + 1, frame_size):
                    if _stale_range(data, start + FRAME_HEADER_BYTES, size):
                        self.pages.add(int.from_bytes(data[start : start + 4]))
                self._inspected_frames += count

    def zero(self, seconds: float) -> None:
        """Work through `pages` for about this long. The log must be empty, and the caller must hold the write lock."""
        deadline, size = time.monotonic() + seconds, self._page_size()
        page_count, has_pointer_maps = self._file.seek(0, os.SEEK_END) // size, any(self._read(52, 4))
        while self.pages and time.monotonic() < deadline:
            number = next(iter(self.pages))
            page = self._read((number - 1) * size, size)
            # The other kinds of page begin with a page's number, which is too small to be taken for a type; or, under
            # `auto_vacuum`, are at known places.
            is_pointer_map = has_pointer_maps and (number - 2) % (size // 5 + 1) == 0
            is_btree = len(page) == size and page[0] << 24 > page_count and not is_pointer_map
            if is_btree and (stale := _stale_range(page, 0, size)):
                self._file.seek((number - 1) * size + stale.start)
                self._file.write(bytes(len(stale)))
            self.pages.remove(number)

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _page_size(self) -> int:
        size = int.from_bytes(self._read(16, 2))
        return 65536 if size == 1 else size

    def _read(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        return self._file.read(size)


def _stale_range(data: bytes, page: int, size: int) -> range | None:
    """The unallocated space of the b-tree page that starts at `page`, unless it is all zeros."""
    if not (header := BTREE_HEADER_BYTES.get(data[page])):
        return None
    start = page + header + 2 * int.from_bytes(data[page + 3 : page + 5])
    end = page + (int.from_bytes(data[page + 5 : page + 7]) or 65536)
    return range(start, end) if start < end <= page + size and data.count(0, start, end) < end - start else None
