"""The chat page with the keyboard alone."""

import pytest
from playwright.async_api import expect

from tests.support.browser import Screen


async def test_typing_reaches_the_message_box_from_wherever_nothing_else_takes_it(context, start_server):
    screen = await Screen.open(context, await start_server())
    keyboard = screen.page.keyboard
    await screen.turn("say one")
    await screen.button("Regenerate").press("Space")
    await expect(screen.page.get_by_text("2 / 2")).to_be_visible()
    await keyboard.press("Control+c")
    await expect(screen.box).not_to_be_focused()
    await keyboard.type("And more")
    await expect(screen.box).to_have_value("And more")
    await screen.page.get_by_label("Search chats").press("x")
    await screen.button("Edit").press("Enter")
    await screen.button("Cancel").press("y")
    await expect(screen.box).to_have_value("And more")


@pytest.mark.parametrize("width", [1200, 400])
async def test_shortcuts_start_a_chat_and_search(context, start_server, width):
    screen = await Screen.open(context, await start_server())
    page = screen.page
    await page.set_viewport_size({"width": width, "height": 700})
    await screen.turn("say one")
    await page.keyboard.press("ControlOrMeta+Shift+O")
    await expect(screen.replies).to_have_count(0)
    await expect(screen.box).to_be_focused()
    await page.keyboard.press("ControlOrMeta+k")
    await expect(page.get_by_label("Search chats")).to_be_focused()
    await page.keyboard.press("Tab")
    await page.keyboard.press("Enter")
    await expect(screen.texts).to_have_text(["one"])
    await page.keyboard.type("Hi")
    await expect(screen.box).to_have_value("Hi")
