"""Nothing that is typed on the chat page is lost, or sent to the wrong place."""

import pytest
from playwright.async_api import expect

from tests.support.browser import Screen
from tests.support.proxy import Proxy
from tests.support.servers import until
from tests.support.wire import Wire

LONG = " ".join(f"word{number}" for number in range(60))


async def test_a_draft_keeps_its_branch(context, start_server):
    server = await start_server()
    wire = await Wire.open(server)
    await wire.turn("say one")
    await wire.turn("say uno", parent="root")
    screen = await Screen.open(context, server)
    await screen.button("Previous version").click()
    await screen.box.fill("say two")
    await screen.page.reload()
    await expect(screen.texts).to_have_text(["one"])
    await screen.button("New chat").click()
    await expect(screen.texts).to_have_count(0)
    await wire.turn("say dos")
    await screen.page.go_back()
    await expect(screen.texts).to_have_text(["one"])
    await screen.box.press("Enter")
    await expect(screen.texts).to_have_text(["one", "two"])

    await screen.box.fill("say three")
    await wire.turn("say eins", parent="root")
    await expect(screen.page.get_by_text("1 / 3")).to_be_visible()
    await screen.box.press("Enter")
    await expect(screen.texts).to_have_text(["one", "two", "three"])
    await expect(screen.box).to_have_value("")
    await wire.turn("say un", parent="root")
    await expect(screen.texts).to_have_text(["un"])


@pytest.mark.parametrize("pause", [0, 80])
async def test_a_double_click_on_send_gives_one_whole_reply(context, start_server, pause):
    server = await start_server(delay=0.002)
    screen = await Screen.open(context, server)
    await screen.box.fill(f"say {LONG}")
    await screen.button("Send").dblclick(delay=pause)
    await expect(screen.texts).to_have_text([LONG])
    await screen.settled()
    await expect(screen.box).to_have_value("")
    assert [message.get("reason") for message in (await server.stored("s")).messages] == [None, "stop"]


async def test_an_edit_outlives_another_edit_a_send_and_a_reload(context, start_server):
    screen = await Screen.open(context, await start_server())
    editors = screen.page.get_by_label("Edited message")
    await screen.turn("say one")
    await screen.turn("say two")
    for index, text in enumerate(["say uno", "say dos"]):
        await screen.button("Edit").first.click()
        await editors.nth(index).fill(text)
    await screen.turn("say three")
    await screen.page.reload()
    await expect(editors.first).to_have_value("say uno")
    await screen.button("Send edit").first.click()
    await expect(screen.texts).to_have_text(["uno"])
    await screen.button("Show it").click()
    await expect(editors).to_have_value("say dos")
    await editors.press("Enter")
    await expect(screen.texts).to_have_text(["one", "dos"])


async def test_editing_the_first_message_keeps_the_tools(context, start_server):
    server = await start_server()
    await (await Wire.open(server)).turn("say one", options={"tools": [{"function": {"name": "weather"}}]})
    screen = await Screen.open(context, server)
    await screen.button("Edit").click()
    await screen.page.get_by_label("Edited message").fill("say uno")
    await screen.button("Send edit").click()
    await expect(screen.texts).to_have_text(["uno"])
    assert "weather" in server.runner.prompts[-1]


async def test_a_message_that_waits_says_so_and_can_be_taken_back_or_corrected(context, start_server):
    server = await start_server()
    screen = await Screen.open(context, server)
    pending = screen.page.locator(".pending")
    await server.stop()
    await expect(screen.state).to_have_text("Reconnecting…")
    await screen.send("say never")
    await expect(pending).to_contain_text("Waiting for the server: say never")
    await screen.button("Take back").click()
    await expect(pending).to_have_count(0)
    await expect(screen.box).to_have_value("say never")
    await screen.send("say wrnog")
    await screen.send("say right")
    await expect(pending).to_contain_text("say right")
    server = await start_server(port=server.port)
    await expect(screen.texts).to_have_text(["right"])
    await expect(screen.box).to_have_value("")
    assert len((await server.stored("s")).messages) == 2


async def test_a_message_that_is_taken_back_too_late_says_so_and_is_no_longer_a_draft(context, start_server):
    server = await start_server(delay=0.01)
    async with Proxy(server.port) as proxy:
        screen = await Screen.open(context, proxy)
        proxy.delay()
        await screen.send("babble")
        await expect(screen.page.locator(".pending")).to_be_visible()
        proxy.is_refusing = True
        proxy.cut_clients()
        await expect(screen.state).to_have_text("Reconnecting…")
        await screen.button("Take back").click()
        proxy.is_refusing = False
        await screen.connected()
        await expect(screen.box).to_have_value("babble")
        proxy.deliver()  # after the cancel, which found nothing to stop
        await expect(screen.alert).to_contain_text("too late to take “babble” back")
        await expect(screen.replies).to_contain_text("Stopped.")
        await expect(screen.box).to_have_value("")


async def test_a_correction_of_a_message_that_was_taken_back_too_late_is_kept(context, start_server):
    server = await start_server()
    async with Proxy(server.port) as proxy:
        screen = await Screen.open(context, proxy)
        proxy.deaf = True
        await screen.send("say one")
        await screen.button("Take back").click()
        await screen.box.fill("say one more")
        proxy.cut()
        await expect(screen.alert).to_contain_text("too late")
        await expect(screen.questions).to_have_text(["say one"])
        await expect(screen.box).to_have_value("say one more")


@pytest.mark.parametrize("leave", ["reload", "New chat"])
@pytest.mark.parametrize("is_edit", [False, True])
async def test_what_was_sent_just_before_leaving_does_not_come_back_as_a_draft(context, start_server, leave, is_edit):
    server = await start_server()
    async with Proxy(server.port) as proxy:
        screen = await Screen.open(context, proxy)
        editor = screen.page.get_by_label("Edited message")
        await screen.turn("say one")
        if is_edit:
            await screen.button("Edit").click()
        else:
            await screen.attach("notes.txt", b"Some notes.")
            await expect(screen.button("Remove notes.txt")).to_be_visible()
        proxy.deaf = True
        await (editor if is_edit else screen.box).fill("say two")
        await (editor if is_edit else screen.box).press("Enter")
        await until(lambda: any("say two" in prompt for prompt in server.runner.prompts))
        await expect(screen.page.locator(".pending")).to_be_visible()
        proxy.is_refusing = True
        proxy.cut()
        if leave == "reload":
            await screen.page.goto("about:blank")
        else:
            await screen.button(leave).click()
        proxy.is_refusing = False
        await screen.page.go_back()
        await expect(screen.questions.last).to_have_text("say two")
        await expect(screen.box).to_have_value("")
        await expect(editor.or_(screen.button("Show it")).or_(screen.button("Remove notes.txt"))).to_have_count(0)


async def test_a_touch_screen_offers_send_during_a_reply(context, start_server):
    server = await start_server(delay=0.01)
    phone = await context.browser.new_context(has_touch=True, is_mobile=True, viewport={"width": 360, "height": 640})
    screen = await Screen.open(phone, server)
    for text in ("babble", "say instead"):
        await screen.box.fill(text)
        await screen.button("Send").tap()
        await expect(screen.box).to_have_value("")
        await expect(screen.texts.last).not_to_be_empty()
    await expect(screen.texts.last).to_have_text("instead")
    await expect(screen.replies.first).to_contain_text("Stopped.")


async def test_escape_stops_a_reply_however_it_began(context, start_server):
    server = await start_server(delay=0.01)
    screen = await Screen.open(context, server)

    async def edit():
        await screen.button("Edit").click()
        await screen.page.get_by_label("Edited message").fill("babble on")
        await screen.page.keyboard.press("Enter")

    for begin in (
        lambda: screen.send("babble"),
        screen.button("Continue").click,
        screen.button("Regenerate").click,
        edit,
    ):
        await begin()
        await expect(screen.replies).to_have_attribute("aria-busy", "true")
        await expect(screen.texts).not_to_be_empty()
        await screen.page.keyboard.press("Escape")
        await expect(screen.replies).to_contain_text("Stopped.")


@pytest.mark.parametrize("focus", ["Edited message", "Send edit"])
async def test_escape_in_the_editor_closes_only_the_editor(context, start_server, focus):
    server = await start_server()
    server.runner.pause_at = 100
    screen = await Screen.open(context, server)
    await screen.send(f"say {LONG}")
    await expect(screen.texts).to_contain_text("word5")
    await screen.button("Edit").click()
    await screen.page.get_by_label(focus).or_(screen.button(focus)).focus()
    for _ in range(3):  # held down
        await screen.page.keyboard.down("Escape")
    await expect(screen.page.get_by_label("Edited message")).to_have_count(0)
    server.runner.pause_at = None
    await expect(screen.texts).to_have_text([LONG])


async def test_a_silent_outage_in_a_reply_is_noticed_and_mended(context, start_server):
    server = await start_server(delay=0.002)
    server.runner.pause_at = 100
    async with Proxy(server.port) as proxy:
        screen = await Screen.open(context, proxy)
        await screen.send(f"say {LONG}")
        await expect(screen.texts).to_contain_text("word5")
        proxy.deaf, server.runner.pause_at = True, None
        await expect(screen.state).to_have_text("Reconnecting…")
        proxy.deaf = False
        await expect(screen.texts).to_have_text([LONG])


async def test_options_that_cannot_work_are_refused_in_the_dialog_in_its_words(context, start_server):
    screen = await Screen.open(context, await start_server())
    page, dialog = screen.page, screen.page.get_by_role("dialog")
    await screen.button("Settings").click()
    await page.get_by_text("More options").click()
    for fields, refusal in [
        ({"Token limit": "3", "Min tokens": "9"}, "“Min tokens” cannot be used: it is more than “Token limit”"),
        (
            {"Min tokens": "", "Beams": "2", "Temperature": "1"},
            "“Temperature” cannot be used: it cannot be combined with “Beams”",
        ),
        ({"Beams": "", "as JSON": '{"sotp": "x"}'}, "“sotp” cannot be used"),
    ]:
        for label, value in fields.items():
            await dialog.get_by_label(label).fill(value)
        await screen.button("Save").click()
        await expect(dialog.get_by_role("alert")).to_contain_text(refusal)
    await expect(dialog.get_by_label("as JSON")).to_be_focused()
    await screen.button("Cancel").click()
    await screen.turn("say whole")
    await expect(screen.texts).to_have_text(["whole"])


async def test_the_version_arrows_stay_in_place(context, start_server):
    server = await start_server()
    wire, tall = await Wire.open(server), "\n\n".join(["line"] * 60)
    await wire.turn(f"say {tall}", max_tokens=999)
    await wire.turn("say short", parent="root")
    screen = await Screen.open(context, server)
    await screen.button("Previous version").click()
    await expect(screen.texts).to_contain_text("line")
    await screen.page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    await expect(screen.button("Previous version")).to_be_in_viewport()
    await expect(screen.button("Continue")).to_have_count(0)


async def test_a_reply_that_nobody_was_reading_says_why_it_stopped(context, start_server):
    server = await start_server(delay=0.01, detach_timeout=0.1)
    wire = await Wire.open(server)
    await wire.start("babble", max_tokens=3000)
    await wire.expect("turn.started")
    wire.drop()
    await until(lambda: not server.backend.sessions._open["default", "s"].is_generating)
    screen = await Screen.open(context, server)
    await expect(screen.replies).to_contain_text("no tab was connected")
    await expect(screen.button("Continue")).to_be_visible()
