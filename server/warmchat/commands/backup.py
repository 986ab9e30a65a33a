"""`warmchat backup`: writes a store's sessions and usage to a file, one session at a time."""

from dataclasses import replace
from pathlib import Path

from warmchat.errors import StartupError
from warmchat.sessions.log import transcript_of
from warmchat.settings import Settings
from warmchat.store.backup.file import OwnerUsage, writing
from warmchat.store.backup.source import open_source
from warmchat.store.interface import SessionKey, Stored, StoreUnavailable
from warmchat.store.whole_session import WholeSession, ended

OWNERS_AT_ONCE = 1000


def at_rest(key: SessionKey, stored: Stored) -> WholeSession:
    messages = list(map(ended, transcript_of(stored).messages.values()))
    meta = replace(stored.meta, cache=None, running=None)
    return WholeSession(key, stored.title, meta, stored.metadata, stored.turns, messages)


async def back_up(settings: Settings, path: Path) -> tuple[int, list[SessionKey]]:
    """Return how many sessions were written, and the damaged ones, which were not."""
    count, damaged = 0, []
    try:
        async with open_source(settings) as source:
            with writing(path) as add:
                for key in await source.session_keys():
                    stored = await source.load(key)  # None if it has been deleted meanwhile
                    if stored and stored.damaged:
                        damaged.append(key)
                    elif stored:
                        add(at_rest(key, stored))
                        count += 1
                owner = None
                while owners := await source.usage_owners(owner, OWNERS_AT_ONCE):
                    for owner in owners:
                        add(OwnerUsage(owner, await source.usage(owner)))
    except StoreUnavailable as error:
        raise StartupError(f"no backup was written: {error}") from None
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None
    return count, damaged
