"""The chat page's settings: each one works, or is refused with the remedy."""

import json

from playwright.async_api import expect

from tests.support.browser import Screen
from tests.support.thinker import ANSWER, Thinker


async def save(screen):
    await screen.button("Save").click()
    await expect(screen.page.get_by_role("dialog")).to_have_count(0)


async def set_prompt(screen, prompt=None, tick=None):
    await screen.button("Settings").click()
    if prompt is not None:
        await screen.page.get_by_role("textbox", name="System prompt").fill(prompt)
    if tick:
        await screen.page.get_by_label(tick).check()
    await save(screen)


async def prompt_of_a_new_chat(screen, server):
    await screen.button("New chat").click()
    await expect(screen.replies).to_have_count(0)
    await screen.connected()
    await screen.turn("say hi")
    messages = (await server.stored(screen.page.url.split("#")[1])).messages
    return "".join(each["content"] for each in messages if each["role"] == "system")


async def test_the_default_system_prompt_changes_only_when_that_is_asked_for(context, start_server):
    server = await start_server()
    screen = await Screen.open(context, server)
    await set_prompt(screen, "Be brief.", tick="Use it for new chats too")
    for own in "Be a pirate.", "":
        await set_prompt(screen, own)
        await screen.turn("say hi")
        assert "Be brief." not in server.runner.prompts[-1] and own in server.runner.prompts[-1]
        assert await prompt_of_a_new_chat(screen, server) == "Be brief."
    await set_prompt(screen, tick="Stop starting new chats with “Be brief.”")
    await screen.turn("say again")
    assert "Be brief." in server.runner.prompts[-1]
    assert await prompt_of_a_new_chat(screen, server) == ""


async def test_an_option_that_the_page_would_override_or_drop_is_refused(context, start_flock):
    screen = await Screen.open(context, await start_flock())
    dialog = screen.page.get_by_role("dialog")
    await screen.button("Settings").click()
    await dialog.get_by_text("More options").click()
    await dialog.get_by_label("Seed").fill("1")
    for options, remedy in [
        ({"model": "birds/b"}, "remove it here, and pick the model under"),
        ({"assistant": "sales"}, "no assistant to choose"),
        ({"logits": True}, "“logits” cannot be used: the page has no view"),
        ({"prompt_logits": True}, "“prompt_logits” cannot be used: the page has no view"),
        ({"prompt_logprobs": 1}, "“prompt_logprobs” cannot be used: the page has no view"),
        ({"logprobs": 9}, "with the % button"),
        ({"seed": 2}, "“Seed” cannot be used: it is also set in the JSON"),
    ]:
        await dialog.get_by_label("as JSON").fill(json.dumps(options))
        await screen.button("Save").click()
        await expect(dialog.get_by_role("alert")).to_contain_text(remedy)
    await dialog.get_by_label("as JSON").fill('{"max_tokens": 3}')
    await save(screen)
    await screen.turn("who")
    await expect(screen.texts).to_have_text(["bir"])


async def test_logprobs_sets_the_number_of_alternatives(context, start_server):
    screen = await Screen.open(context, await start_server())
    await screen.button("Token probabilities").click()
    await screen.button("Settings").click()
    await screen.page.get_by_text("More options").click()
    await screen.page.get_by_label("as JSON").fill('{"logprobs": 9}')
    await save(screen)
    await screen.turn("say Q")
    await screen.replies.get_by_text("Q", exact=True).click()
    await expect(screen.page.get_by_role("table", name="Alternatives").get_by_role("row")).to_have_count(9)


async def test_reasoning_can_be_turned_off_and_on_again(context, start_server):
    screen = await Screen.open(context, await start_server(Thinker(), default_options={"max_tokens": 200}))
    box = screen.page.get_by_label("without reasoning")
    await set_prompt(screen, tick="without reasoning")
    await screen.turn("think")
    await expect(screen.texts).to_have_text([ANSWER])
    await expect(screen.page.locator(".reasoning")).to_have_count(0)
    await screen.button("Settings").click()
    await expect(box).to_be_checked()
    await box.uncheck()
    await save(screen)
    await screen.turn("think")
    await expect(screen.page.locator(".reasoning")).to_have_count(1)


async def test_save_and_the_field_with_the_focus_stay_in_view_in_a_long_form(context, start_server):
    screen = await Screen.open(context, await start_server())
    await screen.page.set_viewport_size({"width": 375, "height": 600})
    await screen.button("Settings").click()
    await screen.page.get_by_text("More options").click()
    is_on_top = """element => {
        const {x, y, width, height} = element.getBoundingClientRect();
        return document.elementFromPoint(x + width / 2, y + height / 2) === element;
    }"""
    for _ in range(7):
        await screen.page.keyboard.press("Tab")
        assert await screen.page.locator(":focus").evaluate(is_on_top)
        assert await screen.button("Save").evaluate(is_on_top)


async def test_the_settings_open_on_a_phone_without_its_keyboard(context, start_server):
    phone = await context.browser.new_context(has_touch=True, is_mobile=True, viewport={"width": 360, "height": 640})
    screen = await Screen.open(phone, await start_server())
    await screen.button("Settings").tap()
    await expect(screen.page.get_by_role("heading", name="Settings")).to_be_focused()
