import asyncio
import subprocess
import sys

import pytest

from tests.support.proxy import Proxy
from tests.support.redis_server import free_port
from tests.support.servers import until
from warmchat.client import ChatError, connect
from warmchat.sessions import session
from warmchat.terminal_text import inert


async def whole(reply):
    return "".join([piece async for piece in reply])


@pytest.mark.parametrize("msgpack", [False, True])
async def test_a_conversation(start_server, msgpack):
    server = await start_server()
    async with connect(server.url, "demo", msgpack=msgpack) as chat:
        reply = await chat.send("say Blue 🦩 \ud83e", options={"logprobs": 0})
        assert await whole(reply) == (await reply.result())["content"] == "Blue 🦩 \ufffd"
        assert len(reply.tokens) == 14
        imported = await chat.send(messages=[{"role": "user", "content": "q"}], reply=False)
        assert (await imported.result())["content"] == "q"
    async with connect(server.url.replace("ws:", "http:"), "demo") as chat:
        assert [message["role"] for message in chat.history()] == ["user", "assistant", "user"]


async def test_words_are_whole_however_the_text_arrives(start_server):
    async with connect((await start_server(delay=0.01)).url) as chat:
        words = [word async for word in (await chat.send("say One  two,\nthr🦩ee 日本。ok ")).words()]
    assert words == ["One", "  two,", "\nthr🦩ee", " 日", "本", "。", "ok", " "]


async def test_a_cancelled_send_that_reaches_the_server_late_is_stopped(start_server):
    server = await start_server(delay=0.01)
    async with Proxy(server.port) as proxy, connect(proxy.url) as chat:
        proxy.delay()
        sending = asyncio.create_task(chat.send("babble"))
        await until(lambda: proxy.delayed_bytes)
        proxy.is_refusing = True
        proxy.cut_clients()
        await until(lambda: proxy.refused)
        sending.cancel()
        proxy.is_refusing = False
        await until(lambda: not chat._pending)
        await (await chat.send("say hi")).result()  # so the server has had the cancel
        proxy.deliver()
        await until(lambda: len(chat.messages) == 4 and chat.history()[-1]["reason"])
        assert chat.history()[-1]["reason"] == "cancelled"


async def test_an_abort_event_stops_the_reply_and_keeps_its_text(start_server):
    async with connect((await start_server(delay=0.002)).url) as chat:
        reply = await chat.send("talk", abort=(abort := asyncio.Event()))
        async for _ in reply:
            abort.set()
        assert reply.text and (await reply.result())["reason"] == "cancelled"


async def test_prepare_may_be_called_at_every_key_and_the_last_text_counts(start_server):
    server = await start_server(no_read_ahead=False)
    async with connect(server.url) as chat:
        for length in range(1001):
            chat.prepare("x" * length)
            await asyncio.sleep(0)
        await until(lambda: server.runner.prompts and "x" * 1000 in server.runner.prompts[-1])
        usage = (await (await chat.send("x" * 1000, options={"max_tokens": 1})).result())["usage"]
    assert usage["cached_tokens"] == usage["prompt_tokens"]


async def test_a_refusal_is_raised_and_the_chat_goes_on(start_server):
    async with connect((await start_server(max_frame="1KB")).url) as chat:
        with pytest.raises(ChatError, match="did you mean") as error:
            await chat.send("hi", options={"top": 1})
        assert (error.value.code, error.value.field) == ("invalid", "options.top")
        with pytest.raises(ChatError, match="the server takes 1024"):
            await chat.send("é" * 600)
        assert await whole(await chat.send("say ok")) == "ok"


async def test_another_client_can_follow_and_cancel_a_reply(server):
    async with connect(server.url, "s") as first:
        reply = await first.send("talk")
        async with connect(server.url, "s") as second:
            followed = second.running()
            await until(lambda: followed.text)
            await followed.cancel()
            assert await whole(followed) == await whole(reply)
        assert (await reply.result())["reason"] == "cancelled"


async def test_dropped_connections_lose_and_repeat_nothing(server):
    async with Proxy(server.port) as proxy, connect(proxy.url, "s") as chat:
        reply, text, cuts = await chat.send("talk", options={"max_tokens": 1500, "logprobs": 0}), "", 0
        async for piece in reply:
            text += piece
            cuts += proxy.cut()
    assert cuts > 3
    assert text == "".join(score["text"] for score in reply.tokens) == (await server.stored("s")).messages[1]["content"]


@pytest.mark.parametrize("log_kept", [True, False], ids=["resumed", "snapshot"])
async def test_a_send_whose_answer_was_lost_runs_once(server, monkeypatch, log_kept):
    monkeypatch.setattr(session, "IDLE_SECONDS", 60 if log_kept else 0)
    async with Proxy(server.port) as proxy, connect(proxy.url, "s") as chat:
        proxy.deaf = True
        sending = asyncio.create_task(chat.send("say once"))
        await until(lambda: server.runner.prompts and not server.cache.allocated)
        await asyncio.sleep(0.2)
        proxy.cut()
        assert await whole(await sending) == "once"
    assert len(server.runner.prompts) == 1


async def test_sends_and_cancels_wait_for_a_server_that_is_away(start_server):
    server = await start_server(delay=0.002)
    async with connect(server.url, "a") as talking, connect(server.url, "b") as waiting:
        reply = await talking.send("talk")
        await server.stop()
        await reply.cancel()
        sending = asyncio.create_task(waiting.send("say back"))
        await start_server(delay=0.002, port=server.port)
        assert (await reply.result())["reason"] == "cancelled"
        assert await whole(await sending) == "back"


async def test_a_send_waits_out_a_store_outage(start_server, redis_server):
    async with connect((await start_server(redis_url=redis_server.url)).url) as chat:
        redis_server.kill()
        sending = asyncio.create_task(chat.send("say stored"))
        await asyncio.sleep(0.3)
        redis_server.start()
        assert await whole(await sending) == "stored"


async def test_a_server_that_stays_away_ends_the_reply_with_an_error(start_server):
    server = await start_server(delay=0.002)
    async with connect(server.url, retry_for=0.2) as chat:
        reply = await chat.send("talk")
        await server.stop()
        with pytest.raises(ChatError, match="cannot reach"):
            await whole(reply)


async def test_deleting_the_session_is_fatal(server):
    async with connect(server.url, "s") as chat:
        reply = await chat.send("talk")
        await server.http.delete("/v1/sessions/s")
        for attempt in (reply.result(), chat.send("again")):
            with pytest.raises(ChatError) as error:
                await attempt
            assert error.value.close_code == 4404


async def test_a_refused_token_is_refreshed_once(start_server):
    server, tokens = await start_server(api_key=["good"]), ["stale", "good", "stale", "stale", "unused"]

    async def next_token():
        return tokens.pop(0)

    async with connect(server.url, token=next_token):
        pass
    with pytest.raises(ChatError, match="4401"):
        async with connect(server.url, token=next_token):
            pass
    assert tokens == ["unused"]


@pytest.mark.parametrize(
    ("url", "name", "words"),
    [
        ("127.0.0.1:{port}", "s", "cannot reach"),
        ("ftp://127.0.0.1", "s", "expected an address"),
        ("127.0.0.1", "a/b", "session id"),
    ],
)
async def test_a_bad_address_fails_at_once(url, name, words):
    with pytest.raises(ChatError, match=words):
        async with connect(url.format(port=free_port()), name):
            pass


def test_text_cannot_command_the_terminal():
    assert inert("a\x1b]0;x\x07\r\n\tb\x9b\u202e 龘") == "a\\x1b]0;x\\x07\n\tb\\x9b\\u202e 龘"


def test_the_client_and_the_command_line_import_no_torch():
    program = "import sys, warmchat.cli, warmchat.client.terminal, warmchat.bench.run; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "transformers", "numba"} & set(modules)


async def test_a_send_withdrawn_while_the_server_is_away_is_never_posted(start_server):
    server = await start_server()
    async with connect(server.url) as chat:
        await server.stop()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(chat.send("never mind"), 0.05)
        await start_server(port=server.port)
        await whole(await chat.send("say kept"))
        assert [message["content"] for message in chat.messages.values()] == ["say kept", "kept"]
