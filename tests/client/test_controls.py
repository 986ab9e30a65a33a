"""Reasoning, scores, logits, tools and images, through the Python client."""

import asyncio
import io
import json
import math
import sys

import pytest
from PIL import Image

from tests.support.parrot import Parrot
from tests.support.proxy import Proxy
from tests.support.servers import PATIENCE, REPOSITORY, until
from warmchat.client import ChatError, connect, image_part, tool_result
from warmchat.client.terminal import Terminal
from warmchat.sessions import session

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
CALL = '<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>'


@pytest.mark.parametrize("log_kept", [True, False], ids=["resumed", "snapshot"])
async def test_reasoning_arrives_once_and_missed_scores_are_owned_up_to(start_server, monkeypatch, log_kept):
    monkeypatch.setattr(session, "IDLE_SECONDS", 60 if log_kept else 0)
    server = await start_server()
    server.runner.pause_at = 12
    said, pieces = "<think>hmm, hmm, hmm</think>Yes", {"reasoning": "", "text": ""}
    async with Proxy(server.port) as proxy, connect(proxy.url, "s") as chat:
        reply = await chat.send(f"say {said}", options={"logprobs": 0})
        await until(lambda: reply.reasoning)
        proxy.deaf, server.runner.pause_at = True, None
        log = server.backend.sessions._open["default", "s"]._log
        await until(lambda: not log.running_turn and (log_kept or len(log.events) == 1))
        proxy.cut()
        async for kind, piece in reply.with_reasoning():
            pieces[kind] += piece
    assert pieces == {"reasoning": "hmm, hmm, hmm", "text": "Yes"}
    assert reply.missed_scores == (not log_kept)
    assert "".join(token["text"] for token in reply.tokens).startswith(said) == log_kept


@pytest.mark.parametrize("msgpack", [False, True])
async def test_logits_are_arrays_that_agree_with_the_scores(start_server, msgpack):
    rows = []

    async def keep(row):
        await asyncio.sleep(0)
        rows.append(row)

    async with connect((await start_server()).url, msgpack=msgpack) as chat:
        reply = await chat.send("say abc", options={"logits": True, "logprobs": 0}, on_logits=keep)
        await reply.result()
    assert [row.id for row in rows] == [token["id"] for token in reply.tokens] != []
    for row, token in zip(rows, reply.tokens, strict=True):
        logprob = row.values[row.id] - math.log(sum(map(math.exp, row.values)))
        assert logprob == pytest.approx(token["logprob"], abs=1e-4)
    assert not reply.missed_scores


async def test_logits_need_a_reader_and_its_error_ends_only_that_turn(start_server):
    async with connect((await start_server()).url) as chat:
        with pytest.raises(ChatError, match="give on_logits"):
            await chat.send("hi", options={"logits": True})
        with pytest.raises(ZeroDivisionError):
            await (await chat.send("talk", options={"logits": True}, on_logits=lambda row: 1 / 0)).result()
        assert (await (await chat.send("say ok", interrupt=True)).result())["content"] == "ok"


async def test_a_prompt_is_scored_without_a_reply_though_the_answer_was_lost(start_server, monkeypatch):
    monkeypatch.setattr(session, "IDLE_SECONDS", 60)
    server = await start_server()
    async with Proxy(server.port) as proxy, connect(proxy.url) as chat:
        await chat.send("first", reply=False)
        proxy.deaf = True
        sending = asyncio.create_task(chat.send("score me", reply=False, options={"prompt_logprobs": 1}))
        await asyncio.sleep(0.1)
        proxy.cut()
        reply = await sending
        assert (await reply.result())["content"] == "score me"
    assert "score me" in "".join(token["text"] for token in reply.prompt_tokens)
    assert reply.prompt_tokens[0]["logprob"] is None and not reply.missed_scores


async def test_an_image_goes_from_a_path_or_from_bytes(start_server, tmp_path):
    Image.new("RGB", (8, 8), "red").save(path := tmp_path / "red.png")
    parrot = Parrot()
    parrot.takes_images = True
    content = [image_part(path), image_part(path.read_bytes()), {"type": "text", "text": "Look."}]
    async with connect((await start_server(parrot)).url) as chat:
        await (await chat.send(content, options={"max_tokens": 1})).result()
        assert chat.images and chat.history()[0]["content"] == content
    assert content[0] == content[1] and content[0]["image_url"]["url"].startswith("data:image/png;base64,")


async def test_the_terminal_dims_reasoning_and_shows_calls_and_results(start_server, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    terminal = Terminal()
    async with connect((await start_server()).url) as chat:
        await terminal.stream(reply := await chat.send(f"say <think>?</think>{CALL}", options={"tools": TOOLS}))
        await (await chat.send(messages=[tool_result(reply.tool_calls[0], {"é": 2})], reply=False)).result()
        terminal.recall(chat.history()[-1])
    printed = capsys.readouterr().out
    assert "\x1b[2m?\x1b[0m" in printed and 'calls f({"x": 1})' in printed and 'result: {"é": 2}' in printed


async def test_the_example_assistant_runs_calls_and_returns_their_results_or_faults(start_server):
    server = await start_server()
    calls = [{"name": "calculate", "arguments": {"operation": "divide", "a": 42, "b": b}} for b in (8, 0)]
    questions = [f"say <tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls]
    example = await asyncio.create_subprocess_exec(
        sys.executable, REPOSITORY / "examples" / "assistant.py", "--url", server.url, *questions
    )
    assert await asyncio.wait_for(example.wait(), PATIENCE) == 0
    (listed,) = (await server.http.get("/v1/sessions")).json()["sessions"]
    messages = (await server.stored(listed["id"])).messages[-8:]
    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "assistant"] * 2
    assert messages[2]["content"] == "5.25" and "ZeroDivisionError" in messages[6]["content"]
    assert messages[2]["tool_call_id"] == messages[1]["tool_calls"][0]["id"]


async def test_a_calls_pieces_arrive_once_through_a_lost_connection(start_server):
    server = await start_server(delay=0.002)
    server.runner.pause_at, pieces = len(CALL) - 16, []
    async with Proxy(server.port) as proxy, connect(proxy.url, "s") as chat:
        reply = await chat.send(f"say {CALL}", options={"tools": TOOLS})
        async for piece in reply.call_pieces():
            if not pieces:
                proxy.cut()
                server.runner.pause_at = None
            pieces.append(piece)
    (call,) = reply.tool_calls
    assert len(pieces) > 1 and {piece["id"] for piece in pieces} == {call["id"]}
    assert "".join(piece["arguments"] for piece in pieces) == call["function"]["arguments"]
