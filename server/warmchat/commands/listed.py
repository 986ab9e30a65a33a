"""A model's line in `warmchat models`, and the file that remembers such lines, as working one out needs torch."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from warmchat.errors import StartupError, first_line
from warmchat.models.memory import COMFORTABLE_SHARE

FILE = "models.json"  # under --cache-dir
NOT_ALL_HERE = "not all here: pull it"


@dataclass(frozen=True)
class Listed:
    size: str = ""
    runner: str = ""
    note: str = ""  # empty for what is no model of ours
    needs: tuple[int, ...] = ()  # the memory for each precision that it could have
    room: int = 0  # what was free

    @classmethod
    def refused(cls, error: StartupError) -> "Listed":
        return cls(note=f"cannot run: {first_line(error)[:100]}")

    def holds_in(self, room: int) -> bool:
        limits = [limit for need in self.needs for limit in (need, need / COMFORTABLE_SHARE)]
        return all((limit <= room) == (limit <= self.room) for limit in limits)


Lines = TypeAdapter(dict[str, Listed])  # by a digest of all else that decides them


def recall(cache_dir: Path) -> dict[str, Listed]:
    with suppress(OSError, ValueError):
        return Lines.validate_json((cache_dir / FILE).read_bytes())
    return {}


def remember(cache_dir: Path, lines: dict[str, Listed]) -> None:
    with suppress(OSError, ValueError):  # the folder is read-only, or a name is not Unicode
        cache_dir.mkdir(parents=True, exist_ok=True)
        (cache_dir / FILE).write_bytes(Lines.dump_json(lines))
