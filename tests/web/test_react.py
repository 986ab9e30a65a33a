"""The hook and the AI SDK's transport, as the guide prints them, with the real libraries in Chromium."""

import pytest
from playwright.async_api import expect

from tests.support.proxy import Proxy
from tests.support.react_app import ReactApp, bundle
from tests.support.servers import until

LONG = " ".join(f"wörd{number}🦩" for number in range(30))


@pytest.fixture(scope="module", params=["react", "ai-sdk"])
def script(request, tmp_path_factory):
    return bundle(tmp_path_factory.mktemp("app"), request.param)


async def shows(app, *texts):
    """The conversation is exactly this, and takes a new message."""
    await expect(app.texts).to_have_text(list(texts))
    await expect(app.button("Regenerate")).to_be_visible()


async def test_a_chat_is_read_ahead_edited_and_regenerated_on_one_socket(context, start_server, site, script):
    server = await start_server(allow_origin=[site.url.rstrip("/")], no_read_ahead=False)
    app = await ReactApp.open(context, site, script, server)
    await app.send("say one")
    await shows(app, "say one", "one")
    await expect(app.box).to_be_empty()
    await app.box.fill("say two")
    await until(lambda: "say one" in server.runner.prompts[-1] and "say two" in server.runner.prompts[-1])
    await app.box.press("Enter")
    await shows(app, "say one", "one", "say two", "two")
    await expect(app.box).to_be_empty()
    await app.box.fill("say <b>2</b>")
    await app.button("Edit").last.click()
    await shows(app, "say one", "one", "say <b>2</b>", "<b>2</b>")
    assert len(app.sockets) == 1

    await app.page.reload()
    await shows(app, "say one", "one", "say <b>2</b>", "<b>2</b>")
    server.runner.pause_at = 0
    try:
        await app.button("Regenerate").click()
        await expect(app.texts).to_have_text(["say one", "one", "say <b>2</b>", ""])
    finally:
        server.runner.pause_at = None
    await shows(app, "say one", "one", "say <b>2</b>", "<b>2</b>")
    stored = (await server.stored("demo")).messages
    text_of = {"root": None} | {message["id"]: message["content"] for message in stored}
    assert [(text_of[message["parent"]], message["content"]) for message in stored] == [
        (None, "say one"),
        ("say one", "one"),
        ("one", "say two"),
        ("say two", "two"),
        ("one", "say <b>2</b>"),
        *[("say <b>2</b>", "<b>2</b>")] * 2,
    ]


async def test_a_reply_resumes_after_a_dropped_socket_and_a_reload(context, start_server, site, script):
    server = await start_server(allow_origin=[site.url.rstrip("/")], delay=0.002)
    async with Proxy(server.port) as proxy:
        proxy.is_refusing = True
        app = await ReactApp.open(context, site, script, proxy)
        await until(lambda: proxy.refused)
        proxy.is_refusing = False
        server.runner.pause_at = 100
        try:
            await app.send(f"say {LONG}")
            await expect(app.texts.nth(1)).to_contain_text("wörd2")
            proxy.cut()
            server.runner.pause_at = 250
            await expect(app.texts.nth(1)).to_contain_text("wörd12")
            await app.page.reload()
            await expect(app.texts.nth(1)).to_contain_text("wörd12")
            await expect(app.button("Stop")).to_be_visible()
        finally:
            server.runner.pause_at = None
        await shows(app, f"say {LONG}", LONG)
        assert len(server.runner.prompts) == 1


async def test_replies_are_stopped_on_the_server_and_a_refusal_is_shown(context, start_server, site, script):
    server = await start_server(allow_origin=[site.url.rstrip("/")])
    app = await ReactApp.open(context, site, script, server)
    for index, reloads in ((1, False), (3, True)):
        server.runner.delay, server.runner.pause_at = 0.002, 50
        try:
            await app.send(f"say {LONG * 2}")
            await expect(app.texts.nth(index)).to_contain_text("wörd0")
        finally:
            server.runner.delay, server.runner.pause_at = 0.1, None  # the rest would outlast the test's patience
        if reloads:
            await app.page.reload()
        await app.button("Stop").click()
        await until(lambda: not server.sequences)
        await expect(app.button("Regenerate")).to_be_visible()

    server.runner.delay = 0
    await app.send("x" * 5000)
    await expect(app.alert).to_contain_text("context")
    await app.box.fill("say two")
    await app.button("Edit").first.click()
    await shows(app, "say two", "two")
    await expect(app.alert).to_have_count(0)
    assert [message["reason"] for message in (await server.stored("demo")).messages[1:4:2]] == ["cancelled"] * 2
