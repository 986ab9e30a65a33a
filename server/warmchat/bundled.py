"""The built chat page and extension, which the package holds if Node was there when it was built."""

import json
import shutil
from pathlib import Path

from warmchat.errors import StartupError

STATIC = Path(__file__).parent / "static"
PAGE, EXTENSION = STATIC / "chat", STATIC / "extension"
EXTENSION_ORIGIN = "chrome-extension://gmimedlhhmpppoonenjbciohgplbimap"  # fixed by the `key` in its manifest
MISSING = (
    "warmchat was installed from source without Node, so it has no chat page or extension. "
    "Install Node 20.19 or 22.12+ and then warmchat again, or install a built wheel"
)


def _holds_our_extension(folder: Path) -> bool:
    try:
        theirs, ours = (json.loads((place / "manifest.json").read_bytes()) for place in (folder, EXTENSION))
        return bool(theirs["key"] == ours["key"])
    except (OSError, ValueError, KeyError, TypeError):
        return False


def write_extension(folder: Path) -> None:
    """Into a new or empty folder, or over an earlier copy. It deletes nothing."""
    if not (EXTENSION / "manifest.json").exists():
        raise StartupError(MISSING)
    try:
        if folder.exists() and any(folder.iterdir()) and not _holds_our_extension(folder):
            raise StartupError(f"{folder} holds other files: name a new or empty folder")
        shutil.copytree(EXTENSION, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    except OSError as error:
        raise StartupError(f"cannot write to {folder}: {error.strerror or error}") from None
