"""Makes an outline of a model on the Hub: files of the true size that hold only their headers.

The files are sparse, so they take almost no disk. Every reader can open them, and gives the true config, formats and
sizes, but zeros for the weights.
"""

import ctypes
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from warmchat.errors import StartupError
from warmchat.models.files import folder as files
from warmchat.models.files.gguf_names import part_names, projectors_for
from warmchat.models.files.hub import Download, file_size, read_range, sibling_names
from warmchat.models.weights.gguf.header import Header, read_header
from warmchat.models.weights.gguf.reader import CONFIG_TENSORS

FIRST_BYTES, LARGEST_HEADER = 64 << 10, 128 << 20
REQUESTS = 8  # at a time
FSCTL_SET_SPARSE = 0x900C4

Fill = Callable[[int, int], bytes]  # downloads from one place in the file up to another, and writes and returns that


def make_outline(download: Download, path: Path, folder: Path) -> Path:
    """`path` is the snapshot, or a GGUF's first file in it. Returns what stands for that in the empty `folder`."""
    place = path.relative_to(download.folder)
    if is_gguf := files.is_gguf_name(path.name):
        names = [place.with_name(part).as_posix() for part in part_names(place.name)]
        names += projectors_for(place.name, sibling_names(path))[:1]
    else:
        names = files.weight_names(path)
        shutil.copytree(path, folder, ignore=shutil.ignore_patterns("*.gguf", *names), dirs_exist_ok=True)
    with ThreadPoolExecutor(REQUESTS) as pool:
        list(pool.map(partial(_write_outline, download, folder, is_gguf), names))
    return folder / place.name


def _write_outline(download: Download, folder: Path, is_gguf: bool, name: str) -> None:
    # A projector may lie in a folder above its model's, but is looked for beside it.
    path, size = folder / (PurePosixPath(name).name if is_gguf else name), file_size(download, name)
    if not path.resolve().is_relative_to(folder.resolve()):
        raise StartupError(f"model {download.repository!r} lists a file outside its own folder, {name!r:.80}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb", buffering=0) as file:
        _extend_sparsely(file, size)

        def fill(start: int, end: int) -> bytes:
            content = read_range(download, name, start, min(end, size)) if start < min(end, size) else b""
            file.seek(start)
            file.write(content)
            return content

        if not is_gguf:
            header_end = 8 + int.from_bytes(fill(0, 8), "little")
            fill(8, min(header_end, LARGEST_HEADER))
            return
        for entry in _fill_gguf_header(path, size, fill).tensors:
            if entry.name in CONFIG_TENSORS:
                fill(entry.start, entry.start + entry.size)


def _fill_gguf_header(path: Path, size: int, fill: Fill) -> Header:
    """A GGUF does not state its header's length, so more is downloaded until all of that can be read."""
    start, end = 0, FIRST_BYTES
    while True:
        fill(start, end)
        is_last_try = end >= min(size, LARGEST_HEADER)
        try:
            header = read_header(path)
        except StartupError:
            if is_last_try:
                raise
        else:
            if is_last_try or min((entry.start for entry in header.tensors), default=0) <= end:
                return header
        start, end = end, 2 * end


def _extend_sparsely(file: BinaryIO, size: int) -> None:
    if sys.platform == "win32":  # where a file is filled with zeros unless it is marked as sparse
        import msvcrt

        handle, returned = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), ctypes.byref(ctypes.c_ulong())
        if not ctypes.windll.kernel32.DeviceIoControl(handle, FSCTL_SET_SPARSE, None, 0, None, 0, returned, None):
            raise StartupError(f"cannot make a sparse file in {Path(file.name).parent}: set TEMP to a folder on NTFS")
    if size:
        file.seek(size - 1)
        file.write(b"\0")
