import json
import logging
import socket
import subprocess
import sys

import pytest

from warmchat.logs import JsonFormatter, TextFormatter

HOSTILE = "a\x1b[2J\n12:00:00 INFO forged\x9b\u202e"


def record(name="warmchat.sessions", error=None, **extra):
    return logging.root.makeRecord(
        name, logging.INFO, "", 0, "Got %s", (HOSTILE,), error and (type(error), error, None), extra=extra
    )


def test_text_shows_fields_after_the_message():
    line = TextFormatter().format(record(session="s", tokens=3, cause="two words", first=None))
    assert line.endswith(' session=s tokens=3 cause="two words" first=null')


def test_text_lets_nothing_control_the_terminal_or_pass_for_a_record():
    first, *traceback = TextFormatter().format(record(error=ValueError(HOSTILE), turn=HOSTILE)).split("\n")
    assert all(line.isprintable() for line in (first, *traceback))
    assert "ValueError" in traceback[0] and all(line.startswith("  ") for line in traceback)


def test_json_is_one_line_that_any_parser_reads():
    line = JsonFormatter().format(record(error=ValueError("why"), turn="t", tokens=3, rate=float("nan"), level="x"))
    entry = json.loads(line, parse_constant=pytest.fail)
    assert line.isascii() and line.isprintable() and "ValueError: why" in entry["traceback"]
    assert (entry["message"], entry["level"], entry["turn"], entry["tokens"]) == (f"Got {HOSTILE}", "info", "t", 3)


@pytest.mark.parametrize("formatter", [TextFormatter, JsonFormatter])
def test_what_a_library_attaches_to_a_record_is_left_out(formatter):
    assert "secret" not in formatter().format(record("uvicorn.error", websocket="secret"))


def test_a_start_that_fails_says_so_in_json(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--log-format", "json", "--port", str(taken.getsockname()[1]), "--data-dir", tmp_path]
        result = subprocess.run([sys.executable, "-m", "warmchat", "serve", *flags], capture_output=True, timeout=60)
    assert (result.returncode, result.stdout) == (1, b"")
    assert "cannot listen" in json.loads(result.stderr)["message"]
