"""The JavaScript client speaks a reply by sentences, and keeps only what was heard."""

import asyncio
import json

import pytest

from tests.support.browser import launch_options
from tests.support.node import node
from tests.support.proxy import Proxy
from tests.support.servers import REPOSITORY, until

STORY = "One 🦩 stood. Two flew! Three slept."


async def run(server, body):
    """Runs a function's body in Node, with an open `chat`, and returns what it returns."""
    launch_options()
    source = f"""import {{connect}} from "warmchat-client";
        const chat = await connect("{server.url}"), story = "say {STORY}";
        console.log(JSON.stringify(await (async () => {{ {body} }})()));
        chat.close();"""
    return json.loads(await node(REPOSITORY / "web", source))


def replies_in(prompt):
    return [part.partition("<|im_end|>")[0] for part in prompt.split("<|im_start|>assistant\n")[1:-1]]


async def test_sentences_are_the_same_however_the_text_arrives(start_server):
    expected = [
        "Dr. Lee ran approx. 5 miles, or 8.05 km. ",
        '"Why?!" ',
        "Nobody 🦩 knows.\n",
        "\n1. Ask her.\n",
        "你好。",
        "再见！",  # noqa: RUF001
        "The end",
    ]
    script = f"""const text = {json.dumps("".join(expected))}, whole = [], slowly = [];
        for await (const sentence of (await chat.send(`say ${{text}}`)).sentences()) whole.push(sentence);
        const {{firstSentence}} = await import("./client/dist/sentences.js");
        let unread = "";
        for (const character of text) {{
            const sentence = firstSentence(unread += character);
            if (sentence) slowly.push(sentence);
            unread = unread.slice(sentence.length);
        }}
        return [whole, [...slowly, unread]];"""
    assert await run(await start_server(), script) == [expected, expected]


async def test_a_running_reply_is_interrupted_through_a_reconnect(start_server):
    server = await start_server(delay=0.035)  # so that no token is still held for a batch when the model stands still
    server.runner.pause_at = len("One 🦩 stood. Two".encode())
    script = """const reply = await chat.send(story), spoken = [];
        for await (const sentence of reply.sentences()) {
            spoken.push(sentence);
            const dropped = new Promise((resolve) => chat.subscribe(() => chat.state === "open" || resolve()));
            await fetch(`http://127.0.0.1:PORT/v1/sessions/${chat.session}`, {method: "PATCH", body: '{"title":"cut"}',
                headers: {"content-type": "application/json"}});
            await dropped;
            await reply.interrupt(sentence);
        }
        await (await chat.send("say next")).result();
        return spoken;"""
    async with Proxy(server.port) as proxy:
        running = asyncio.create_task(run(proxy, script.replace("PORT", str(server.port))))
        try:
            # The title says that the first sentence has come, while the model stands in the second.
            while not running.done() and '"cut"' not in (await server.http.get("/v1/sessions")).text:
                await asyncio.sleep(0.02)
            proxy.is_refusing = True
            proxy.cut()
            await until(lambda: proxy.refused or running.done())
            proxy.is_refusing = False
        finally:
            server.runner.pause_at, server.runner.delay = None, 0
        assert await running == ["One 🦩 stood. "]
    assert [text.strip() for text in replies_in(server.runner.prompts[-1])] == ["One 🦩 stood."]


@pytest.mark.parametrize(
    ("units", "kept"), [(0, []), (5, ["One "]), (6, ["One 🦩"]), (100, [STORY])], ids=["none", "half", "part", "all"]
)
async def test_the_next_prompt_has_only_what_was_heard_of_a_finished_reply(start_server, units, kept):
    server = await start_server()
    script = f"""const reply = await chat.send(story);
        await reply.result();
        const {{id}} = await reply.interrupt(reply.text.slice(0, {units}));
        const isHead = id === chat.head;
        await (await chat.send("say next")).result();
        return isHead;"""
    assert await run(server, script)
    assert replies_in(server.runner.prompts[-1]) == kept


async def test_an_interruption_can_be_repeated_but_cannot_invent_text_or_drop_later_turns(start_server):
    script = """const reply = await chat.send(story), why = (error) => error.field ?? error.code;
        const first = await reply.interrupt("");
        const outcomes = [first.content, (await reply.interrupt("")).id === first.id];
        outcomes.push(await reply.interrupt("Never said").catch(why));
        await (await chat.send("say next")).result();
        return [...outcomes, await reply.interrupt("").catch(why), chat.history().at(-1).content];"""
    assert await run(await start_server(), script) == ["", True, "heard", "invalid", "next"]
