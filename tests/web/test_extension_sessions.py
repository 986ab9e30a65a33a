"""The panel when its chat is deleted, or when the options come to name another user or server."""

import pytest
from playwright.async_api import expect

from tests.support.extension import only_session, open_panel

LONG = "word " * 60


async def delete_only_session(server):
    (summary,) = (await server.http.get("/v1/sessions")).json()["sessions"]
    (await server.http.delete(f"/v1/sessions/{summary['id']}")).raise_for_status()


async def check_new_chat(panel, server):
    await expect(panel.replies).to_have_count(0)
    await panel.connected()
    await expect(panel.alert).to_have_count(0)
    await panel.turn("say anew")
    page, *rest = await only_session(server)
    assert "Flamingos" in page["content"] and [each["content"] for each in rest] == ["say anew", "anew"]


async def test_a_chat_that_is_deleted_elsewhere_gives_way_to_a_new_one(extension, start_server, site):
    server = await start_server(delay=0.01)
    panel = await open_panel(extension, server, site)
    await panel.turn("say one")
    await panel.box.fill("half a question")
    await delete_only_session(server)
    await expect(panel.page.get_by_text("The earlier chat was deleted")).to_be_visible()
    await expect(panel.box).to_have_value("half a question")
    await check_new_chat(panel, server)

    for kills_worker in (False, True):
        await panel.send(f"say {LONG}")
        await expect(panel.texts.last).to_contain_text("word")
        if kills_worker:
            await extension.kill_worker()
        await delete_only_session(server)
        await check_new_chat(panel, server)

    await panel.page.close()
    await delete_only_session(server)
    await check_new_chat(await extension.click_toolbar_button(site.url), server)


@pytest.mark.parametrize("changed", ["token", "address"])
async def test_another_account_finds_nothing_of_the_previous_one(extension, start_server, site, changed):
    keys = ["ann=key-a", "bob=key-b"]
    server = await start_server(api_key=keys)
    first = await open_panel(extension, server, site, token="key-a")
    await first.turn("say secret one")
    site.put("owls.html", "<p>Owls hunt at night.</p>")
    other_site = f"{site.url.replace('127.0.0.1', 'localhost')}owls.html"
    await (await extension.context.new_page()).goto(other_site)
    await extension.click_toolbar_button(other_site)
    panels = await extension.panels(2)
    for panel in panels:
        await panel.turn("say secret two")
        await panel.box.fill("secret draft")
    stored = "async () => JSON.stringify(await chrome.storage.session.get())"
    ids = [
        each["id"]
        for each in (await server.http.get("/v1/sessions", headers={"Authorization": "Bearer key-a"})).json()[
            "sessions"
        ]
    ]
    assert len(ids) == 2 and all([each in await panels[0].page.evaluate(stored) for each in ids])

    await extension.set_options(server.url, "key-a")  # saving the same account drops nothing
    await expect(panels[0].box).to_have_value("secret draft")
    await expect(panels[0].texts.last).to_have_text("secret two")

    await server.stop()  # the panels must not need a server to forget
    account = (server.url, "key-b") if changed == "token" else (server.url.replace("127.0.0.1", "localhost"), "key-a")
    await extension.set_options(*account)
    for panel in panels:
        await expect(panel.box).to_have_value("")
        await expect(panel.page.get_by_text("secret")).to_have_count(0)
    assert not any([each in await panels[0].page.evaluate(stored) for each in ids])

    server = await start_server(api_key=keys, port=server.port)
    for panel in panels:
        await panel.connected()
        await panel.turn("say fresh")
        await expect(panel.texts).to_have_text(["fresh"])
    assert len(server.runner.prompts) == 2 and not any("secret" in prompt for prompt in server.runner.prompts)


async def test_a_message_that_is_erased_elsewhere_is_marked_in_the_panel(extension, start_server, site):
    server = await start_server()
    panel = await open_panel(extension, server, site)
    await panel.turn("say one")
    (session,) = (await server.http.get("/v1/sessions")).json()["sessions"]
    question = (await only_session(server))[-2]
    await server.http.delete(f"/v1/sessions/{session['id']}/messages/{question['id']}")
    await expect(panel.page.get_by_text("This message was erased.")).to_be_visible()
    await expect(panel.questions).to_have_count(0)
