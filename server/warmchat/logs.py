"""The server's log, as text or as JSON. A record's `extra` becomes its fields."""

import json
import logging
import math
import sys
import threading
from datetime import UTC, datetime
from typing import Literal

from rich.console import Console

STANDARD = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}
LIBRARIES = ("torch", "transformers", "huggingface_hub")  # which bring handlers of their own

Value = str | int | float | None


def _fields(record: logging.LogRecord) -> dict[str, Value]:
    """Only our own: libraries attach whole connections to their records."""
    if record.name.partition(".")[0] != "warmchat":
        return {}
    return {name: _plain(value) for name, value in vars(record).items() if name not in STANDARD}


def _plain(value: object) -> Value:
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)


def _printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _word(value: Value) -> str:
    is_bare = isinstance(value, str) and value and value.isprintable() and set(value).isdisjoint(' "=\\')
    return str(value) if is_bare else json.dumps(value)


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        words = [self.formatTime(record, "%H:%M:%S"), record.levelname, record.getMessage()]
        lines = [" ".join([*words, *(f"{name}={_word(value)}" for name, value in _fields(record).items())])]
        if record.exc_info:  # indented, so that nothing in it can pass for a record
            lines += [f"  {line}" for line in self.formatException(record.exc_info).split("\n")]
        return "\n".join(map(_printable, lines))


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, Value] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry | {name: value for name, value in _fields(record).items() if name not in entry})


class ConsoleHandler(logging.Handler):
    """Logs above the progress bar, with no markup."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._console.out(self.format(record), highlight=False)
        except Exception:  # a closed or full stderr must not fail a turn
            self.handleError(record)


def _is_news(record: logging.LogRecord) -> bool:
    # uvicorn answers a text frame that is not UTF-8 with 1007, and also logs it as a crash of its own.
    return not (record.name == "uvicorn.error" and record.exc_info and record.exc_info[0] is UnicodeDecodeError)


def _log_crash(error: BaseException | None) -> None:
    logging.getLogger("warmchat").critical("An exception was not handled", exc_info=error)


def start_logging(log_format: Literal["text", "json"], console: Console) -> None:
    """For a process that is the server's own."""
    is_json = log_format == "json"
    handler = logging.StreamHandler() if is_json else ConsoleHandler(console)
    handler.setFormatter(JsonFormatter() if is_json else TextFormatter())
    handler.addFilter(_is_news)
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("warmchat").setLevel(logging.INFO)
    if is_json:
        logging.captureWarnings(True)
        sys.excepthook = lambda _, error, __: _log_crash(error)
        threading.excepthook = lambda crash: _log_crash(crash.exc_value)


def gather_library_logs() -> None:
    """Once the model's libraries are imported, make them log through the root logger."""
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.partition(".")[0] in LIBRARIES and isinstance(logger, logging.Logger):
            for handler in [handler for handler in logger.handlers if type(handler) is logging.StreamHandler]:
                logger.removeHandler(handler)
                logger.propagate = True
