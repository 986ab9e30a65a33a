"""`warmchat packed`: lists and removes the packed copies of models."""

from collections.abc import Collection
from datetime import date
from pathlib import Path

from warmchat.commands.tables import print_table
from warmchat.errors import StartupError
from warmchat.protocol.model import suggestion
from warmchat.runners.cpu.packed_copies import list_copies, remove_copy
from warmchat.sizes import format_size


def list_packed(cache_dir: Path) -> None:
    if not (copies := list_copies(cache_dir)):
        print(f"There are no packed models in {cache_dir}")
        return
    rows = [(c.model, c.precision, format_size(c.size), date.fromtimestamp(c.last_used).isoformat()) for c in copies]
    print_table(("MODEL", "PRECISION", "SIZE", "LAST USED"), sorted(rows))


def remove_packed(cache_dir: Path, names: Collection[str] | None) -> None:
    """Remove the copies of the named models, or every copy if `names` is None."""
    copies = list_copies(cache_dir)
    known = {copy.model for copy in copies}
    for name in names or ():
        if name not in known:
            raise StartupError(f"there is no packed copy of {name!r} in {cache_dir}{suggestion(name, known)}")
    chosen = [copy for copy in copies if names is None or copy.model in names]
    for copy in chosen:
        try:
            remove_copy(copy)
        except OSError as error:
            raise StartupError(f"cannot remove {copy.folder}: {error.strerror}") from None
    print(f"Freed {format_size(sum(copy.size for copy in chosen))}. A model is packed again when it is next loaded.")
