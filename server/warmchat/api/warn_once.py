"""Tells the operator, once each, of the fields that clients send and the server ignores."""

import logging
from collections.abc import Iterable

from warmchat.protocol.model import LONGEST_ECHO

log = logging.getLogger(__name__)

MAX_NAMES = 256


class UnknownFields:
    def __init__(self) -> None:
        self._seen: set[str] = set()

    def note(self, names: Iterable[str]) -> None:
        for name in (each[:LONGEST_ECHO] for each in names):
            if name not in self._seen and len(self._seen) < MAX_NAMES:
                self._seen.add(name)
                log.warning("An unknown field of a request is ignored", extra={"field": name})
