"""What the chat page shows around its messages, and where in them it stays."""

from playwright.async_api import expect

from tests.support.browser import Screen
from tests.support.shown import shown
from tests.support.wire import Wire

TWO_FRAMES = "() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
GAP = "view => view.scrollHeight - view.clientHeight - view.scrollTop"


async def test_the_end_stays_in_view_when_a_phone_is_turned(context, start_server):
    screen = await shown(context, await start_server(), ["Words that wrap. " * 40] * 5 + ["A\n\n" * 20])
    for width, height in (320, 568), (667, 320), (320, 568):
        await screen.page.set_viewport_size({"width": width, "height": height})
        await screen.page.evaluate(TWO_FRAMES)
        assert await screen.page.get_by_role("region", name="Conversation").evaluate(GAP) <= 1


async def test_an_inline_system_message_is_shown_in_its_place(context, start_server):
    server = await start_server()
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Price?"},
        {"role": "assistant", "content": "5"},
        {"role": "system", "content": "It is now 7.", "inline": True},
        {"role": "user", "content": "And now?"},
    ]
    await (await Wire.open(server)).turn(messages=messages, reply=False)
    screen = await Screen.open(context, server)
    await screen.page.get_by_text("A note to the model").click()
    await expect(screen.page.locator(".note p")).to_have_text(["It is now 7."])
    await expect(screen.page.locator(".note + article")).to_contain_text("And now?")


async def test_a_reply_that_was_stopped_before_it_began_claims_no_work(context, start_server):
    screen = await Screen.open(context, await start_server(delay=0.5))
    await screen.send("A long question. " * 200)
    await expect(screen.replies).to_contain_text("Reading")
    await screen.page.keyboard.press("Escape")
    await expect(screen.replies).to_have_text("Stopped.")


async def test_an_import_says_so_if_the_server_is_away(context, start_server):
    screen = await Screen.open(context, await start_server())
    await screen.page.route("**/import", lambda route: route.abort())
    file = {"name": "a.json", "mimeType": "application/json", "buffer": b'[{"role": "user", "content": "Hi"}]'}
    await screen.page.locator("nav input[type=file]").set_input_files(file)
    await expect(screen.alert).to_have_text("“a.json” was not imported. The server cannot be reached. Is it running?")
