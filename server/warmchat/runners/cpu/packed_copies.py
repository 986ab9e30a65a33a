"""Lists and removes the packed copies of models under `--cache-dir`. It imports no torch."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

FOLDER, PARTIAL, LABEL = "packed", "partial-", "label.txt"
MINIATURE = "-miniature"  # follows the fingerprint in the name of the small copy that the start-up check runs


@dataclass(frozen=True)
class Label:
    """What `warmchat packed` shows for a copy, whose folder is named by digests."""

    model: str
    precision: str

    def write(self, folder: Path) -> None:
        (folder / LABEL).write_bytes(os.fsencode(f"{self.precision}\n{self.model}"))


@dataclass(frozen=True)
class PackedCopy:
    folder: Path
    model: str
    precision: str
    size: int
    last_used: float


def list_copies(cache_dir: Path) -> list[PackedCopy]:
    copies = []
    for folder in sorted((cache_dir / FOLDER).glob("*/")):
        if MINIATURE in folder.name or folder.name.startswith(PARTIAL):
            continue
        with suppress(OSError):  # a server has just removed it
            precision, _, model = os.fsdecode((folder / LABEL).read_bytes()).partition("\n")
            size = sum(file.stat().st_size for file in folder.iterdir())
            copies.append(PackedCopy(folder, model, precision, size, folder.stat().st_mtime))
    return copies


def remove_copy(copy: PackedCopy) -> None:
    """A server that has the model loaded is not disturbed, and packs it again at its next load."""
    # Rename it first. Windows refuses that while a server has a file open, and the copy then stays whole.
    shutil.rmtree(copy.folder.rename(copy.folder.with_name(f"{PARTIAL}{copy.folder.name}")), ignore_errors=True)
    for miniature in copy.folder.parent.glob(f"{copy.folder.name.partition('-')[0]}{MINIATURE}-*"):
        shutil.rmtree(miniature, ignore_errors=True)
