"""The JSON encoding that both stores use for metadata and events. Changing it needs a new FORMAT and a migration."""

import json
from dataclasses import asdict
from typing import Any

from warmchat.errors import StartupError
from warmchat.store.interface import Event, Meta

FORMAT = 1
ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"))


def check_format(found: object, where: str) -> None:
    if str(found) != str(FORMAT):
        raise StartupError(
            f"{where} has data format {found}, and this version of warmchat reads format {FORMAT}: upgrade warmchat"
        )


def dump(document: Any) -> str:
    return ENCODER.encode(document)


def dump_meta(meta: Meta) -> str:
    return dump(asdict(meta))


def load_meta(text: str) -> Meta:
    return Meta(**json.loads(text))


def dump_event(event: Event) -> str:
    return dump([event.seq, event.writer, event.frame, event.private])


def load_event(text: str) -> Event:
    return Event(*json.loads(text))
