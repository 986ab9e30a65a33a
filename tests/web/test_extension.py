import asyncio
import functools
import json
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.async_api import expect

from tests.support.browser import launch_options
from tests.support.extension import Extension
from tests.support.proxy import Proxy
from tests.support.servers import until
from warmchat.bundled import EXTENSION

LONG = " ".join(f"word{number}" for number in range(60))
ARTICLE = "Flamingos are pink because of what they eat. " * 8
CHROME_IDLE_SECONDS = 30


def write_out(folder):
    launch_options()
    return subprocess.run([sys.executable, "-m", "warmchat", "extension", folder], capture_output=True, text=True)


@pytest.fixture
def site(tmp_path):
    page = f"<title>Birds</title><nav>Menu</nav><main><p>{ARTICLE}</p><p id=last>They sleep on one leg.</p></main>"
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "index.html").write_text(page)
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture
async def extension(chromium, start_server, tmp_path):
    assert write_out(tmp_path / "unpacked").returncode == 0
    extension = Extension(chromium, tmp_path / "unpacked", tmp_path / "profile")
    try:
        await extension.attach()
        yield extension
    finally:
        extension.close()


async def open_panel(extension, server, site, token=""):
    await extension.set_options(server.url, token)
    await extension.context.pages[0].goto(site)
    return await extension.click_toolbar_button(site)


async def only_session(server):
    (summary,) = (await server.http.get("/v1/sessions")).json()["sessions"]
    return (await server.stored(summary["id"])).messages


async def test_the_page_is_sent_once_and_a_selection_starts_a_chat_of_its_own(extension, start_server, site):
    server = await start_server()
    panel = await open_panel(extension, server, site)
    await panel.connected()
    await panel.turn("say **one**")
    await panel.turn("say two")
    await expect(panel.texts).to_have_text(["one", "two"])
    page, _, first, _, second = await only_session(server)
    assert ARTICLE.strip() in page["content"] and "Menu" not in page["content"]
    assert server.runner.prompts[-1].count("one leg") == 1
    assert second["usage"]["cached_tokens"] > first["usage"]["prompt_tokens"] > len(ARTICLE)

    panel = await extension.click_toolbar_button(site)
    await expect(panel.texts).to_have_text(["one", "two"])
    tab = next(page for page in extension.context.pages if page.url == site)
    await tab.evaluate("getSelection().selectAllChildren(document.getElementById('last'))")
    panel = await extension.click_toolbar_button(site)
    await expect(panel.page.get_by_role("heading", name="Ask about your selection")).to_be_visible()
    await panel.turn("say three")
    assert "one leg" in server.runner.prompts[-1] and "Flamingos" not in server.runner.prompts[-1]
    await next(page for page in extension.context.pages if page.url == site).evaluate("getSelection().empty()")
    panel = await extension.click_toolbar_button(site)
    await expect(panel.page.get_by_role("heading", name="Ask about this page")).to_be_visible()


async def test_the_page_and_then_each_question_are_read_ahead(extension, start_server, site):
    server = await start_server(no_read_ahead=False)
    panel = await open_panel(extension, server, site)
    await until(lambda: server.runner.prompts)
    await panel.turn("say one")
    await panel.box.fill("say two")
    await until(lambda: "say two" in server.runner.prompts[-1])
    await panel.turn("say two")
    first, second = (message["usage"] for message in (await only_session(server))[2::2])
    assert first["cached_tokens"] > len(ARTICLE) and second["cached_tokens"] == second["prompt_tokens"]


async def test_a_reply_carries_on_when_the_worker_is_killed(extension, start_server, site):
    server = await start_server(delay=0.002)
    async with Proxy(server.port) as proxy:
        panel = await open_panel(extension, proxy, site)
        await panel.connected()
        await panel.page.evaluate("""() => {
            window.seen = [];
            const note = () => seen.push(document.querySelector(".markdown")?.textContent ?? "");
            new MutationObserver(note).observe(document.body, {subtree: true, childList: true, characterData: true});
        }""")
        server.runner.pause_at, proxy.deaf = 0, True  # the first kill comes before the turn is known to be accepted
        await panel.send(f"say {LONG}")
        for following, word in ((120, "word5"), (240, "word25"), (None, "word59")):
            await until(lambda: server.runner.paused)
            before = proxy.connections
            proxy.deaf = False
            await extension.kill_worker()
            server.runner.pause_at = following
            await until(lambda before=before: proxy.connections > before)
            await expect(panel.texts).to_contain_text(word)
        await panel.settled()
        seen = await panel.page.evaluate("seen")
    assert seen[-1] == LONG and all(LONG.startswith(text) for text in seen) and seen == sorted(seen, key=len)
    assert [message["role"] for message in await only_session(server)] == ["system", "user", "assistant"]
    await expect(panel.box).to_have_value("")


@pytest.mark.long
async def test_the_worker_keeps_its_socket_through_idle_time(extension, start_server, site):
    server = await start_server()
    async with Proxy(server.port) as proxy:
        await (await open_panel(extension, proxy, site)).connected()
        await extension.detach()  # a debugger would keep the worker alive by itself
        before = proxy.connections
        await asyncio.sleep(CHROME_IDLE_SECONDS + 10)
        await extension.attach()
        await extension.panel().turn("say still here")
        assert proxy.connections == before


async def test_options_give_a_token_and_a_long_page_is_cut_to_fit(extension, start_server, site):
    server = await start_server(api_key=["ann=key"], context=256, system_prompt="Fixed.")
    panel = await open_panel(extension, server, site)
    await expect(panel.alert).to_contain_text("needs a valid token")
    assert "Not saved" in await extension.set_options("ftp://127.0.0.1")
    assert "Connected to" in await extension.set_options(server.url, "key")
    await panel.connected()
    await panel.turn("say fits")
    await expect(panel.page.get_by_text("sees only its beginning")).to_be_visible()
    assert "Flamingos" in server.runner.prompts[-1]


def test_it_is_written_only_where_it_harms_nothing_and_asks_for_no_host(tmp_path):
    assert write_out(tmp_path / "new").returncode == write_out(tmp_path / "new").returncode == 0
    refused = write_out(tmp_path)
    assert refused.returncode == 1 and "holds other files" in refused.stderr
    manifest = json.loads((EXTENSION / "manifest.json").read_text())
    assert manifest["permissions"] == ["activeTab", "scripting", "sidePanel", "storage"]
    assert not {"host_permissions", "content_scripts", "externally_connectable"} & set(manifest)
