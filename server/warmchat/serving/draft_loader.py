"""Loads a model's automatic draft model while the model is already serving."""

import logging
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from warmchat.errors import StartupError
from warmchat.heap import release_freed_memory
from warmchat.models.progress import Progress
from warmchat.serving.token_engine import TokenEngine

if TYPE_CHECKING:
    from warmchat.serving.local_model import LoadedDraft

log = logging.getLogger(__name__)

IDLE_SECONDS = 0.05  # between looks at the engine
JOIN_SECONDS = 10.0  # a download that has stalled reports no progress


class _Closed(Exception):
    """The model has been unloaded meanwhile."""


class DraftLoader:
    """It works on a thread of its own, and pauses at each report of progress for as long as the engine has work."""

    def __init__(
        self,
        load: "Callable[[Progress], LoadedDraft | None]",
        engine: TokenEngine,
        on_loaded: "Callable[[LoadedDraft], None]",
        model_name: str,
    ) -> None:
        self._load, self._engine, self._on_loaded, self._labels = load, engine, on_loaded, {"model": model_name}
        self._closed, self._lock = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._run, name="load-draft", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """After this, `on_loaded` is not called."""
        with self._lock:
            self._closed.set()

    def join(self) -> None:
        """Call it after `close`: torch aborts a process that exits while one of its operations is running."""
        self._thread.join(JOIN_SECONDS)

    def _run(self) -> None:
        try:
            self._wait_until_idle()
            draft = self._load(lambda *_: self._wait_until_idle())
        except Exception as error:
            if not self._closed.is_set():
                is_explained = isinstance(error, StartupError)
                message = "Drafting by n-gram lookup alone, as the draft model could not be loaded: %s"
                log.warning(message, error, extra=self._labels, exc_info=not is_explained)
            return
        release_freed_memory()
        with self._lock:
            if draft and self._closed.is_set():
                draft.close()
            elif draft:
                self._on_loaded(draft)
                log.info("The draft model is ready", extra=self._labels | {"step_cost": round(draft.step_cost, 3)})

    def _wait_until_idle(self) -> None:
        while not (self._engine.is_idle or self._closed.wait(IDLE_SECONDS)):
            pass
        if self._closed.is_set():
            raise _Closed
