"""A real llama-server that is wrong, busy, gone or killed."""

import asyncio
from pathlib import Path

import pytest

from tests.serving.outside.test_outside_replies import only
from tests.support.gguf_files import save_tiny_gguf, tokenizer_metadata
from tests.support.redis_server import free_port
from tests.support.servers import ServerProcess, until
from tests.support.tokenizers import byte_level
from tests.support.wire import Wire
from warmchat.errors import StartupError
from warmchat.settings import Settings

LETTERS = {"temperature": 0, "logit_bias": only("abcdefg")}


async def held_reply(wire, relay, **fields):
    """Starts a reply of 80 tokens, of which the engine has sent a few."""
    relay.hold_after(10)
    turn = await wire.start("hello", max_tokens=80, options=LETTERS, **fields)
    await wire.expect("delta")
    return turn


async def whole_reply(server):
    return (await (await Wire.open(server, "quiet")).turn("hello", max_tokens=80, options=LETTERS))["content"]


async def test_a_reply_waits_for_a_killed_engine_and_loses_nothing(engine, start_over):
    wire = await Wire.open(server := await start_over(engine))
    turn = await held_reply(wire, engine.relay)
    engine.kill()
    engine.relay.cut()
    assert (await wire.expect("status"))["state"] == "queued"
    await asyncio.to_thread(engine.start)
    message = await wire.done(turn)
    assert (message["reason"], message["usage"]["completion_tokens"]) == ("length", 80), message.get("error")
    assert wire.text(turn) == message["content"] == await whole_reply(server)


async def test_the_wait_is_bounded_and_keeps_the_text(engine, start_over):
    wire = await Wire.open(await start_over(engine, engine_wait=0.5))
    turn = await held_reply(wire, engine.relay)
    engine.kill()
    engine.relay.cut()
    message = await wire.done(turn)
    assert message["reason"] == "error" and "no engine was available for 0.5 s" in message["error"]
    assert wire.text(turn) == message["content"] != ""


async def test_a_session_stays_with_one_engine_until_that_fails(start_engine, start_over):
    engines = [await start_engine(), await start_engine()]
    wire = await Wire.open(server := await start_over(*engines))
    for each in engines:
        each.relay.calls.clear()
    for _ in range(4):
        await wire.turn("hello", options=LETTERS)
    spare, home = sorted(engines, key=lambda each: len(each.relay.calls))
    assert (len(spare.relay.calls), len(home.relay.calls)) == (0, 4)
    turn = await held_reply(wire, home.relay, parent="root")
    home.kill()
    home.relay.cut()
    await wire.done(turn)
    assert spare.relay.calls and wire.text(turn) == await whole_reply(server)


async def test_a_cancel_frees_the_only_slot_for_a_reply_that_waits(start_engine, start_over):
    server = await start_over(engine := await start_engine(slots=1))
    first, second = await Wire.open(server, "first"), await Wire.open(server, "second")
    turn = await held_reply(first, engine.relay)
    waiting = await second.start("hi", options=LETTERS)
    assert (await second.expect("status"))["state"] == "queued"
    await first.send("cancel", turn=turn)
    message = await first.done(turn)
    assert (message["reason"], message["content"]) == ("cancelled", first.text(turn))
    await until(lambda: engine.relay.calls[-1]["n_predict"] == 20)
    assert engine.relay.open_streams == 1
    engine.relay.release()
    assert (await second.done(waiting))["usage"]["completion_tokens"] == 20


async def test_a_killed_server_goes_on_and_never_imports_torch(engine, tiny_gguf, tmp_path):
    server = ServerProcess(tmp_path, "--engine", engine.relay.http_url, "--model", tiny_gguf, fresh_starts=1)
    try:
        await asyncio.to_thread(server.start)
        assert "llama-server at http" in server.log.read_text()
        wire = await Wire.open(server)
        turn = await held_reply(wire, engine.relay)
        if (maps := Path(f"/proc/{server.process.pid}/maps")).exists():
            assert "tokenizers" in maps.read_text() and "libtorch" not in maps.read_text()
        server.kill()
        await wire.closed()
        engine.relay.cut()
        await asyncio.to_thread(server.start)
        again = await Wire.open(server, cursor=wire.events[-1]["cursor"])
        await again.done(turn)
        assert wire.text(turn) + again.text(turn) == await whole_reply(server)
    finally:
        server.kill()


async def test_another_models_tokenizer_is_refused(engine, start_over, tmp_path):
    metadata = tokenizer_metadata(byte_level())
    tokens = metadata["tokenizer.ggml.tokens"]
    for name, (first, second) in {"text": (tokens.index("x"), tokens.index("y")), "control": (2, 0)}.items():
        swapped = list(tokens)
        swapped[first], swapped[second] = tokens[second], tokens[first]
        save_tiny_gguf(path := tmp_path / name / "tiny.gguf", metadata={"tokenizer.ggml.tokens": swapped})
        with pytest.raises(StartupError, match="its tokenizer is not that of"):
            await start_over(engine, model=str(path))


async def test_the_key_comes_from_the_environment(start_engine, start_over, monkeypatch):
    engine = await start_engine("--api-key", "sesame")
    with pytest.raises(StartupError, match="refuses the key: set WARMCHAT_ENGINE_KEY"):
        await start_over(engine)
    monkeypatch.setenv("WARMCHAT_ENGINE_KEY", "sesame")
    server = await start_over(engine)
    assert len(await whole_reply(server)) == 80
    assert "sesame" not in (await server.http.get("/ready")).text


async def test_a_start_that_cannot_work_names_the_cause(engine, start_over, start_server, tmp_path):
    with pytest.raises(StartupError, match=r"does not answer.*after 0.3 s"):
        await start_over(f"http://127.0.0.1:{free_port()}", engine_wait=0.3)
    with pytest.raises(StartupError, match="expected llama-server"):
        await start_over(str((await start_server(data_dir=tmp_path / "other")).http.base_url))
    with pytest.raises(StartupError, match="context of 1024 tokens is less than the 2000"):
        await start_over(engine, context=2000)
    with pytest.raises(StartupError, match=r"--precision is for a model that warmchat computes"):
        await start_over(engine, precision="int8")


@pytest.mark.parametrize("url", ["127.0.0.1:8080", "ws://127.0.0.1", "http://me:secret@127.0.0.1"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(ValueError, match="expected a URL"):
        Settings(engine=[url])
