"""In-process pub/sub: delivers each session's events and signals to its local subscribers."""

from collections.abc import Iterable

from warmchat.store.interface import Event, Listener, SessionKey, Signal


class Feed:
    def __init__(self) -> None:
        self._listeners: dict[SessionKey, list[Listener]] = {}

    def __contains__(self, key: SessionKey) -> bool:
        return key in self._listeners

    def add(self, key: SessionKey, listener: Listener) -> None:
        self.remove(key, listener)
        self._listeners.setdefault(key, []).append(listener)

    def remove(self, key: SessionKey, listener: Listener) -> None:
        if others := [other for other in self._listeners.pop(key, ()) if other != listener]:
            self._listeners[key] = others

    def publish(self, key: SessionKey, notices: Iterable[Event | Signal]) -> None:
        for listener in self._listeners.get(key, ()):
            for notice in notices:
                listener(notice)
