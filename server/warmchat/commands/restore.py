"""`warmchat restore`: adds a backup's sessions and usage to a store."""

from collections.abc import Iterable
from pathlib import Path

from warmchat.commands.backup import at_rest
from warmchat.errors import StartupError
from warmchat.settings import Settings
from warmchat.store.backup.file import OwnerUsage, Record, records_in
from warmchat.store.interface import Store, StoreUnavailable
from warmchat.store.journal import Journal
from warmchat.store.migration import Tally
from warmchat.store.opening import open_store
from warmchat.store.whole_session import create_session


async def _add(store: Store, records: Iterable[Record]) -> Tally:
    tally, journal = Tally(), Journal(store)
    try:
        for record in records:
            if isinstance(record, OwnerUsage):
                for day in record.days:
                    await store.restore_usage(record.owner, day)
            elif await create_session(store, journal, record):
                tally.copied += 1
            elif (found := await store.load(record.key)) and not found.damaged and at_rest(record.key, found) == record:
                tally.already_there += 1
            else:
                tally.different.append(record.key)
    except StoreUnavailable as error:
        raise StartupError(f"stopped after {tally.copied} sessions, and can be run again: {error}") from None
    return tally


async def restore(settings: Settings, path: Path) -> Tally:
    """Nothing is removed or overwritten, so it can be run again after any failure."""
    try:
        with path.open("rb") as file:
            for _ in records_in(file):  # a damaged file is refused before the store is touched
                pass
            store = await open_store(settings)
            try:
                return await _add(store, records_in(file))
            finally:
                await store.close()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror or error}") from None
