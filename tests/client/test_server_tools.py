"""Assistants and the tools that a server runs, in the Python client and the terminal chat."""

import asyncio
import io
import sys
from contextlib import asynccontextmanager

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from tests.support.servers import until
from tests.support.tool_server import ToolServer
from warmchat.client import ChatError, connect
from warmchat.client.terminal import Terminal


@pytest.fixture
async def script():
    async with ToolServer() as server:
        yield server


async def ask(chat, script, **options):
    reply, _ = await asyncio.gather(chat.send("Refund it", options=options), script.start_turn("One moment."))
    return reply


@pytest.mark.parametrize("step_comes_first", [False, True])
async def test_a_turn_with_steps_is_one_reply(script, step_comes_first):
    seen = []

    async def allow(step):
        seen.append(step.status)
        if step.status == "confirm":
            await step.confirm(True)

    async with connect(script.url, on_tool=allow) as chat:
        reply = await ask(chat, script, assistant="sales")
        if step_comes_first:
            await script.emit("turn.step", messages=script.messages("")[1:2])
        await script.emit("tool", **script.tool("confirm"))
        assert await script.receive() == {"type": "confirm", "turn": reply.turn, "call": "c", "allow": True}
        assert chat.running() is reply
        await script.emit("tool", **script.tool("done"))
        await script.end_turn("One moment.", " Done.")
        assert (await reply.result())["content"] == reply.text == "One moment. Done."
        pieces = [getattr(piece, "status", piece) async for _, piece in reply.with_tools()]
        assert pieces == ["Hm.So.", "One moment.", "confirm", "done", " Done."] and seen == ["confirm", "done"]
        assert [message["id"] for message in chat.history()] == ["question", "step", "result", "answer"]
        assert (reply.tool_calls, chat.tools, chat.running()) == ([], [], None)
        assert (chat.assistants, chat.assistant_at(), chat.assistant_at("root")) == (
            ["support", "sales"],
            "sales",
            None,
        )


@pytest.mark.parametrize("resumed", [True, False])
async def test_an_answer_is_resent_until_its_call_has_another_status(script, resumed):
    seen = []

    async def drop(status):
        await script.drop(resumed=resumed, messages=script.messages("")[:2], head="step", tools=[script.tool(status)])

    async with connect(script.url, on_tool=lambda step: seen.append(step.status)) as chat:
        reply = await ask(chat, script)
        await script.emit("tool", **script.tool("confirm"))
        await until(lambda: chat.tools)
        with pytest.raises(ChatError, match="True or False"):
            await chat.confirm("c", "no")
        await chat.confirm("c", False)
        answer = await script.receive()
        await drop("confirm")
        assert await script.receive() == answer and answer["allow"] is False
        await script.emit("tool", **script.tool("declined"))
        await until(lambda: len(seen) == 2)
        await chat.confirm("c", True)
        await reply.cancel()
        assert (await script.receive())["type"] == "cancel"
        await drop("declined")
        assert (await script.receive())["type"] == "cancel"
        await script.end_turn("One moment.", " No.")
        assert (await reply.result())["content"] == "One moment. No." and seen == ["confirm", "declined"]
        sending = asyncio.create_task(chat.send("Next"))
        assert (await script.receive())["type"] == "send"
        sending.cancel()


async def test_a_snapshot_of_a_finished_turn_gives_its_last_reply(script):
    async with connect(script.url) as chat:
        reply = await ask(chat, script)
        await script.drop(resumed=False, messages=script.messages("One moment. Done.", reason="stop"), head="answer")
        assert "".join([piece async for piece in reply]) == "One moment. Done."


async def test_a_new_client_sees_a_waiting_confirmation(script):
    script.next_ready |= {"messages": script.messages("")[:2], "head": "step", "tools": [script.tool("confirm")]}
    async with connect(script.url, on_tool=lambda step: step.confirm(True)) as chat:
        reply = chat.running()
        assert (await script.receive())["allow"] is True
        await script.end_turn("One moment.", " Done.")
        assert "".join([piece async for piece in reply]) == "One moment. Done."


async def test_an_error_in_the_callback_cancels_the_turn(script):
    async with connect(script.url, on_tool=lambda step: 1 / 0) as chat:
        reply = await ask(chat, script)
        await script.emit("tool", **script.tool("confirm"))
        with pytest.raises(ZeroDivisionError):
            await reply.result()
        assert await script.receive() == {"type": "cancel", "turn": reply.turn}


@asynccontextmanager
async def asked_in_a_terminal(script, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    with create_pipe_input() as keys, create_app_session(keys, DummyOutput()) as screen:
        async with connect(script.url) as chat:
            streaming = asyncio.create_task(Terminal().stream(await ask(chat, script)))
            await script.emit("tool", **script.tool("confirm", "re\x1b[2Jfund", "{\n\u200b}"))
            await until(lambda: screen.app and screen.app.is_running)
            yield keys
            await script.end_turn("One moment.", " Done.")
            await streaming


@pytest.mark.parametrize(("typed", "sent"), [("y\r", True), ("\r", False), ("\x04", False), ("\x03", "cancel")])
async def test_the_terminal_asks_before_a_tool_runs(script, monkeypatch, capsys, typed, sent):
    async with asked_in_a_terminal(script, monkeypatch) as keys:
        keys.send_text(typed)
        frame = await script.receive()
    assert frame.get("allow", frame["type"]) == sent
    assert "wants to run re\\x1b[2Jfund({\\n\\u200b})\n" in capsys.readouterr().err


async def test_the_terminal_withdraws_a_question_that_was_answered_elsewhere(script, monkeypatch, capsys):
    async with asked_in_a_terminal(script, monkeypatch):
        await script.emit("tool", **script.tool("running"))
    printed = capsys.readouterr()
    assert 'runs refund({"order": 7})' in printed.err and " Done.\n" in printed.out


@pytest.mark.parametrize(
    ("arguments", "typed", "shown"),
    [
        (["--assistant", "sales", "Refund it"], b"", "One moment.\n Done.\n"),
        ([], b"/assistant 2\n/assistant\nRefund it\n", "  1. support\n* 2. sales\n"),
    ],
    ids=["flag", "command"],
)
async def test_a_piped_chat_chooses_an_assistant_and_declines_tools(script, arguments, typed, shown):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    command = [sys.executable, "-m", "warmchat", "chat", "--url", script.url, *arguments]
    output = asyncio.create_task((await asyncio.create_subprocess_exec(*command, **pipes)).communicate(typed or b"\n"))
    assert (await script.start_turn("One moment."))["options"] == {"assistant": "sales"}
    await script.emit("tool", **script.tool("confirm"))
    assert (await script.receive())["allow"] is False
    await script.end_turn("One moment.", " Done.")
    out, err = await output
    assert shown in out.decode() and "wants to run refund" in err.decode()
