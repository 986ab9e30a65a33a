import asyncio
import json

import pytest
from playwright.async_api import expect

from tests.support.extension import ARTICLE, BIRDS, only_session, open_panel, text_read, write_out
from tests.support.proxy import Proxy
from tests.support.servers import until
from tests.support.thinker import Thinker
from warmchat.bundled import EXTENSION

LONG = " ".join(f"word{number}" for number in range(60))
CHROME_IDLE_SECONDS = 30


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

    panel = await extension.click_toolbar_button(site.url)
    await expect(panel.texts).to_have_text(["one", "two"])
    tab = extension.tab(site.url)
    await tab.evaluate("getSelection().selectAllChildren(document.getElementById('last'))")
    panel = await extension.click_toolbar_button(site.url)
    await expect(panel.page.get_by_role("heading", name="Ask about your selection")).to_be_visible()
    await panel.turn("say three")
    assert "one leg" in server.runner.prompts[-1] and "Flamingos" not in server.runner.prompts[-1]
    await extension.tab(site.url).evaluate("getSelection().empty()")
    panel = await extension.click_toolbar_button(site.url)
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
    await expect(panel.page.get_by_text("Too long for this model")).to_be_visible()
    assert "Flamingos" in server.runner.prompts[-1]


async def test_the_text_has_every_article_and_frame_and_nothing_hidden(extension, start_server, site):
    site.put("inner.html", "<p id=inner>Framed words.</p>")
    posts = "".join(
        f"<article><h2>Post {number}</h2><p>{ARTICLE * (9 if number == 1 else 1)}</p></article>" for number in (1, 2, 3)
    )
    rest = "<table><tr><td>a<td>b</table><p style='display: none'>Hidden</p><iframe src=inner.html></iframe>"
    server = await start_server(context=8192)
    panel = await open_panel(extension, server, site, html=f"<nav>Menu</nav>{posts}{rest}")
    await panel.turn("say hi")
    text = await text_read(panel)
    assert all(part in text for part in ("Post 1\n", "Post 2\n", "Post 3\n", "a\tb", "Framed words."))
    assert "Hidden" not in text and "Menu" not in text and text in server.runner.prompts[-1]

    story = f"<div class=sidebar>Buy now</div><div><p>{ARTICLE}</p><p>{ARTICLE}</p></div><footer>Imprint</footer>"
    policy = """<meta http-equiv=Content-Security-Policy content="require-trusted-types-for 'script'">"""
    site.put("story.html", policy + story)
    await extension.tab(site.url).goto(f"{site.url}story.html")
    panel = await extension.click_toolbar_button(site.url)
    await expect(panel.replies).to_have_count(0)
    await expect(panel.page.locator(".page-text p")).to_have_text(ARTICLE * 2)


async def test_text_in_shadow_roots_is_read_where_it_is_shown(extension, start_server, site):
    site.put("inner.html", "<p>Framed.</p>")
    inner = "<x-b><template shadowrootmode=closed>Closed.<iframe src=inner.html></iframe></template>Unshown.</x-b>"
    html = f"<div><template shadowrootmode=open>Before. <slot>Unused.</slot> {inner}</template>Slotted.</div>"
    panel = await open_panel(extension, await start_server(), site, html=html)
    assert (await text_read(panel)).split() == ["Before.", "Slotted.", "Closed.", "Framed."]


async def test_a_selection_in_a_frame_is_read_or_explained(extension, start_server, site):
    site.put("inner.html", "<p>Framed</p><p>Other</p>")
    foreign = site.url.replace("127.0.0.1", "localhost")
    html = f"{BIRDS}<iframe id=own src=inner.html></iframe><iframe id=foreign src={foreign}inner.html></iframe>"
    await open_panel(extension, await start_server(), site, html=html)
    await extension.tab(site.url).frame_locator("#own").get_by_text("Framed").select_text()
    await extension.tab(site.url).locator("#own").focus()
    panel = await extension.click_toolbar_button(site.url)
    await expect(panel.page.locator(".page-text p")).to_have_text("Framed")
    await extension.tab(site.url).locator("#foreign").focus()
    panel = await extension.click_toolbar_button(site.url)
    await expect(panel.page.get_by_text("You were in a frame from another site")).to_be_visible()


async def test_a_changed_page_is_read_again_and_a_followed_link_is_pointed_out(extension, start_server, site):
    server = await start_server()
    site.put("next.html", "<title>Owls</title><p>Owls hunt at night.</p>")
    panel = await open_panel(extension, server, site)
    await panel.turn("say one")
    tab = extension.tab(site.url)
    await tab.evaluate("last.textContent = 'They sleep on two legs.'")
    await panel.turn("say two")
    assert "two legs" in server.runner.prompts[-1].partition("say one")[2]
    await expect(panel.texts).to_have_text(["one", "two"])
    await expect(panel.page.locator(".page-text p")).to_contain_text("two legs")

    await tab.evaluate("location.href = 'next.html'")
    await panel.button("Read the new page").click()
    await expect(panel.page.get_by_role("heading", name="Owls")).to_be_visible()
    await panel.turn("say three")
    assert "Owls hunt" in server.runner.prompts[-1] and "Flamingos" not in server.runner.prompts[-1]

    await tab.goto(site.url.replace("127.0.0.1", "localhost"))  # which the click gave no permission for
    await panel.button("Read the new page").click()
    await expect(panel.page.get_by_text("click the toolbar button")).to_be_visible()


async def test_a_question_that_waits_for_the_server_never_goes_to_another_page(extension, start_server, site):
    server = await start_server()
    site.put("next.html", "<p>Owls hunt at night.</p>")
    panel = await open_panel(extension, server, site)
    await panel.connected()
    await server.stop()
    await expect(panel.alert).to_contain_text("has stopped answering")
    await panel.send("say about flamingos")
    await expect(panel.page.locator(".pending")).to_contain_text("say about flamingos")
    await extension.tab(site.url).goto(f"{site.url}next.html")
    panel = await extension.click_toolbar_button(site.url)
    server = await start_server(port=server.port)
    await panel.connected()
    await expect(panel.alert).to_contain_text("has not been sent")
    await expect(panel.box).to_have_value("say about flamingos")
    await panel.turn("say about owls")
    assert [message["content"] for message in await only_session(server)][1:] == ["say about owls", "about owls"]


async def test_a_question_that_is_taken_back_too_late_says_so(extension, start_server, site):
    server = await start_server(delay=0.01)
    async with Proxy(server.port) as proxy:
        panel = await open_panel(extension, proxy, site)
        await panel.connected()
        proxy.delay()
        await panel.send("babble")
        await panel.button("Take back").click()
        await expect(panel.box).to_have_value("babble")
        proxy.deliver()
        await expect(panel.alert).to_contain_text("too late to take “babble” back")
        await expect(panel.replies).to_contain_text("Stopped.")
        await expect(panel.box).to_have_value("")


async def test_the_panel_can_end_the_reasoning(extension, start_server, site):
    panel = await open_panel(extension, await start_server(Thinker(delay=0.05)), site)
    await panel.send("think")
    await panel.button("Answer now").click()
    await expect(panel.texts).to_contain_text("Forty-two")


async def test_the_panel_picks_a_model_and_typesets_maths(extension, start_flock, site):
    server = await start_flock()
    gate = server.flock.hold_back("birds/b")
    panel = await open_panel(extension, server, site)
    await panel.turn("say $x^2$")
    await expect(panel.texts.locator(".katex")).to_be_visible()
    await panel.picker.select_option("birds/b")
    await expect(panel.page.get_by_role("progressbar", name="b: Downloading")).to_be_visible()
    gate.set()
    await panel.turn("who")
    await expect(panel.replies.locator(".model")).to_have_text(["a", "b"])
    await panel.button("New chat").click()
    await expect(panel.replies).to_have_count(0)
    await panel.turn("who")
    await expect(panel.texts).to_have_text(["birds/b"])


def test_it_is_written_only_where_it_harms_nothing_and_asks_for_no_host(tmp_path):
    assert write_out(tmp_path / "new").returncode == write_out(tmp_path / "new").returncode == 0
    refused = write_out(tmp_path)
    assert refused.returncode == 1 and "holds other files" in refused.stderr
    manifest = json.loads((EXTENSION / "manifest.json").read_text())
    assert manifest["permissions"] == ["activeTab", "scripting", "sidePanel", "storage"]
    assert not {"host_permissions", "content_scripts", "externally_connectable"} & set(manifest)
