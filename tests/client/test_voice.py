"""What a voice assistant needs of the Python client: whole sentences, and keeping only what was heard."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.proxy import Proxy
from tests.support.servers import until
from tests.support.tool_server import ToolServer
from warmchat.client import ChatError, connect
from warmchat.client.sentences import first_sentence

SAID = "One 🦩. Two 𠮷. Three."


def split(pieces):
    sentences, unread = [], ""
    for piece in pieces:
        unread += piece
        while sentence := first_sentence(unread):
            sentences.append(sentence)
            unread = unread[len(sentence) :]
    return [*sentences, unread]


@pytest.mark.parametrize(
    "marked",
    [
        "Dr. Smith paid $3.50 on Jan. 5 at 5 p.m. |Then he left.",
        "J. R. Tolkien wrote, e.g. The Hobbit, for the U.S. Army etc. and me. |So did I. |No. |See No. 7.",
        'He said "Go." |"Why?" she asked. |Well... maybe?! |**Yes.** |It\'s 20 °C. |It isn\'t. |Fine.',
        "\nSteps:\n\n|1. Open it\n|**2. Close it.** |Wait.\n|- a\n|- b",
        "It costs 5. |Visit example.org or call v1.2. |Done",
        "你好。|今天好吗\uff1f\uff01|「はい。」|そうです。",
        "यह ठीक है। |هل أنت بخير؟ |🦩! |Yes. ",
    ],
)
def test_sentences_end_where_a_reader_would_pause(marked):
    text = marked.replace("|", "")
    assert split(text) == split([text]) == marked.split("|")


@given(st.lists(st.text('aA1. \n!"。🦩', max_size=6)))
def test_sentences_do_not_depend_on_how_the_text_arrives(pieces):
    assert split(pieces) == split(["".join(pieces)])


async def test_a_sentence_is_given_before_the_reply_ends_and_before_a_tool_runs():
    async with ToolServer() as script, connect(script.url) as chat:
        reply, _ = await asyncio.gather(chat.send("Refund it"), script.start_turn("Sure. One moment."))
        sentences = reply.sentences()
        assert await anext(sentences) == "Sure. "
        await script.emit("tool", **script.tool("running"))
        assert await anext(sentences) == "One moment."
        await script.end_turn("Sure. One moment.", " Done. Bye")
        assert [sentence async for sentence in sentences] == [" Done. ", "Bye"]


async def next_prompt(chat, server):
    await (await chat.send("say next")).result()
    return server.runner.prompts[-1].partition("Three.<|im_end|>\n")[2].partition("<|im_start|>user\nsay next")[0]


@pytest.mark.parametrize("heard", ["", "One 🦩. ", SAID])
async def test_a_finished_reply_keeps_only_what_was_heard(start_server, heard):
    server = await start_server()
    async with connect(server.url) as chat:
        reply = await chat.send(f"say {SAID}")
        assert [sentence async for sentence in reply.sentences()] == ["One 🦩. ", "Two 𠮷. ", "Three."]
        first, second = await asyncio.gather(reply.interrupt(heard), reply.interrupt(heard))
        assert first == second == chat.history()[-1] and first["content"] == heard
        assert await next_prompt(chat, server) == (f"<|im_start|>assistant\n{heard}<|im_end|>\n" if heard else "")


@pytest.mark.parametrize("is_cut", [False, True], ids=["connected", "reconnecting"])
async def test_a_running_reply_is_stopped_and_keeps_only_what_was_heard(start_server, is_cut):
    server = await start_server()
    server.runner.pause_at = 14
    async with Proxy(server.port) as proxy, connect(proxy.url) as chat:
        reply = await chat.send(f"say 🦩 {SAID}")
        await until(lambda: reply.text and server.runner.paused)
        if is_cut:
            proxy.cut()
        interrupting = asyncio.create_task(reply.interrupt("🦩"))
        ownership = server.backend.sessions._open["default", chat.session]._ownership
        await until(lambda: ownership.is_cancelled or interrupting.done())
        server.runner.pause_at = None
        assert (await interrupting)["content"] == "🦩" and (await reply.result())["reason"] == "cancelled"
        assert await next_prompt(chat, server) == "<|im_start|>assistant\n🦩<|im_end|>\n"


async def test_an_interruption_cannot_invent_text_or_undo_later_turns(start_server):
    async with connect((await start_server()).url) as chat:
        reply = await chat.send(f"say {SAID}")
        await reply.result()
        with pytest.raises(ChatError, match="start of the reply"):
            await reply.interrupt("Two")
        await (await chat.send("say next")).result()
        with pytest.raises(ChatError, match="last message"):
            await reply.interrupt("One")
        assert len(chat.messages) == 4
