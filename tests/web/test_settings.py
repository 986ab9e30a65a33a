"""The chat page's settings: each one works, or is refused with the remedy."""

import json

from playwright.async_api import expect

from tests.support.browser import Screen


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
