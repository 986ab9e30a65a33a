"""`warmchat run`, `pull`, `models`, `packed` and `chat`, as a user types them."""

import asyncio
import subprocess
import sys
from unittest.mock import Mock

from typer.testing import CliRunner

from tests.support.loading import edit_json, find, set_free_memory
from tests.support.models import save_tiny_model
from tests.support.servers import PATIENCE
from warmchat import cli
from warmchat.commands import models, pull
from warmchat.models.files import fingerprint


async def warmchat(*arguments, piped=b""):
    command = [sys.executable, "-m", "warmchat", *map(str, arguments)]
    done = await asyncio.to_thread(subprocess.run, command, input=piped, capture_output=True, timeout=3 * PATIENCE)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def invoke(*arguments):
    result = CliRunner().invoke(cli.app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.output


def test_version_and_short_help():
    assert invoke("--version")[1].startswith("warmchat 0.")
    assert invoke("-h") == invoke("--help") and "--precision" in invoke("pull", "-h")[1]


def test_the_list_is_worked_out_again_only_for_what_has_changed(hub, tmp_path, monkeypatch):
    def last_word():
        return invoke("models", "--device", "cpu", "--cache-dir", tmp_path / "cache")[1].splitlines()[1].split()[5]

    monkeypatch.setattr(fingerprint, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(models, "listed_model", worked_out := Mock(wraps=models.listed_model))
    save_tiny_model(tmp_path / "tiny", "llama")
    hub.publish("org/tiny", tmp_path / "tiny")
    folder = find("org/tiny").folder
    assert [last_word(), last_word(), worked_out.call_count] == ["yes,", "yes,", 1]
    set_free_memory(monkeypatch, 1000)
    assert [last_word(), last_word(), worked_out.call_count] == ["no,", "no,", 2]
    edit_json(folder / "config.json", rope_theta=5.0)
    assert [last_word(), worked_out.call_count] == ["no,", 3]


def test_a_pulled_model_is_listed_and_its_packed_copy_can_be_removed(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(pull, "start_logging", lambda *_: None)
    save_tiny_model(tmp_path / "tiny", "llama")
    hub.publish("org/tiny", tmp_path / "tiny")
    cache = "--cache-dir", tmp_path / "cache"
    assert "No model is on disk" in invoke("models", *cache)[1]
    assert "and packed at int8" in invoke("pull", "org/tiny", "--device", "cpu", *cache)[1]
    requests = len(hub.requests)
    _, row, _, advice, *_ = invoke("models", "--device", "cpu", *cache)[1].splitlines()
    assert row.split()[:6] == ["org/tiny", "1.1MB", "fused,", "int8", "yes", "yes,"] and "Worth getting" in advice
    assert len(hub.requests) == requests

    assert [line.split()[:2] for line in invoke("packed", *cache)[1].splitlines()[1:]] == [["org/tiny", "int8"]]
    code, complaint = invoke("packed", "--remove", "org/tin", *cache)
    assert code == 1 and "did you mean 'org/tiny'" in complaint
    assert invoke("packed", "--remove", "org/tiny", *cache)[0] == 0
    assert not list((tmp_path / "cache" / "packed").glob("*/"))
    code, complaint = invoke("pull", "org/none", *cache)
    assert code == 1 and "'org/none' was not found" in complaint


async def test_run_chats_with_no_server_and_its_hint_comes_back(tiny_llama, tmp_path):
    flags = "--cache-dir", tmp_path, "--precision", "float32", "--options", '{"max_tokens": 3}'
    code, printed, complaints = await warmchat("run", tiny_llama[0], "--data-dir", tmp_path, *flags, piped=b"hello\n")
    assert code == 0 and "tokens reused" in printed and "Traceback" not in complaints, complaints
    hint = printed.rpartition("To come back: warmchat ")[2].split()
    assert "> hello" in (await warmchat(*hint, *flags))[1]


async def test_one_question_prints_only_its_answer_and_takes_piped_text(start_flock):
    server = await start_flock()
    url = f"http://127.0.0.1:{server.port}/v1"
    assert await warmchat("chat", "--url", url, "--model", "birds/b", "who") == (0, "birds/b\n", "")
    printed = (await warmchat("chat", "--url", url, "Why?", piped="\ufeffsay é\x1b[2J\n".encode()))[1]
    assert printed == "é\\x1b[2J\n\nWhy?\n"
    for question, piped, words in (("x", b"\xff\xfe", "not text in UTF-8"), ("raise", b"", "the reply failed")):
        code, _, complaint = await warmchat("chat", "--url", url, question, piped=piped)
        assert code == 1 and words in complaint


async def test_the_model_command_lists_and_switches_and_the_hint_keeps_the_url(start_flock):
    server = await start_flock()
    lines = b"/model\n/model 2\nwho\n/model birds/c\nwho\n"
    _, printed, _ = await warmchat("chat", "--url", server.url, "--session", "s", piped=lines)
    assert "* 1. birds/a  4,096 tokens, loaded\n  2. birds/b  not downloaded\n" in printed
    assert [message["content"] for message in (await server.stored("s")).messages[1::2]] == ["birds/b", "birds/c"]
    assert printed.endswith(f"To come back: warmchat chat --url {server.url} --session s\n")
    assert (await warmchat("chat", "--url", server.url, "--session", "s"))[1].startswith("birds/c, session s")
