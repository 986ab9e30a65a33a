"""Tells the operator, once each, of things that clients keep sending."""

import logging
from collections.abc import Iterable

from warmchat.protocol.model import LONGEST_ECHO

log = logging.getLogger(__name__)

MAX_WARNINGS = 256


class WarnOnce:
    def __init__(self) -> None:
        self._seen: set[tuple[str, ...]] = set()

    def warn(self, message: str, **fields: str) -> None:
        if (key := (message, *fields.values())) not in self._seen and len(self._seen) < MAX_WARNINGS:
            self._seen.add(key)
            log.warning(message, extra=fields)


class UnknownFields(WarnOnce):
    def note(self, names: Iterable[str]) -> None:
        for name in names:
            self.warn("An unknown field of a request is ignored", field=name[:LONGEST_ECHO])
