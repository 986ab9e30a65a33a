"""One user's things on the chat page never reach the next."""

import json
import time

import jwt
from playwright.async_api import expect

from tests.support.browser import Screen, http_address

KEYS = ["ann=anns-key", "bob=bobs-key"]


async def signed_in(context, server, token, session="s"):
    screen = await Screen.open(context, server, session, connected=False)
    await screen.sign_in(token)
    return screen


async def test_signing_out_reaches_every_tab(context, start_server):
    server = await start_server(api_key=KEYS)
    first, second, asleep = [await signed_in(context, server, "anns-key") for _ in range(3)]
    await first.turn("say private")
    await first.button("Settings").click()
    await first.page.get_by_label("System prompt").fill("A private prompt")
    await first.page.get_by_label("Use it for new chats too").check()
    await first.button("Save").click()
    await expect(first.page.get_by_role("dialog")).to_have_count(0)
    for screen in (first, second, asleep):
        await screen.box.fill("A private draft")
    await asleep.page.goto(f"{http_address(server)}/health")
    await first.button("Sign out").click()
    await expect(first.page.get_by_role("dialog")).to_be_visible()
    await asleep.page.goto(f"{http_address(server)}/#s")
    for screen in (first, second, asleep):
        await expect(screen.page.get_by_role("dialog")).to_contain_text("needs a token")
        await expect(screen.page.locator("html")).not_to_contain_text("private")
        stored = await screen.page.evaluate("JSON.stringify([localStorage, sessionStorage])")
        assert "anns-key" not in stored and "private" not in stored


async def test_settings_and_drafts_belong_to_their_identity(context, start_server):
    server = await start_server(api_key=KEYS)
    screen = await signed_in(context, server, "anns-key")

    async def become(token):
        await screen.page.evaluate("sessionStorage.removeItem('warmchat.token')")  # a sign-out would remove the rest
        await screen.page.reload()
        await screen.sign_in(token)
        await screen.page.goto(f"{http_address(server)}/#s")
        await screen.connected()

    await screen.button("Settings").click()
    await screen.page.get_by_label("System prompt").fill("Ann's secret")
    await screen.page.get_by_label("Use it for new chats too").check()
    await screen.button("Save").click()
    await expect(screen.page.get_by_role("dialog")).to_have_count(0)
    await screen.box.fill("Ann's draft")
    await become("bobs-key")
    await expect(screen.box).to_have_value("")
    await screen.turn("say hi")
    assert "secret" not in server.runner.prompts[-1]
    await become("anns-key")
    await expect(screen.box).to_have_value("Ann's draft")
    await screen.button("New chat").click()
    await expect(screen.page.locator("button.system")).to_contain_text("Ann's secret")


async def test_a_refused_token_hides_the_chats_and_a_new_one_brings_the_draft_back(context, start_server):
    server = await start_server(jwt_secret=(secret := "s" * 32))
    screen = await Screen.open(context, server, connected=False)
    await screen.sign_in(jwt.encode({"sub": "ann", "exp": time.time() + 3600}, secret))
    await screen.turn("say private")
    await screen.box.fill("half a thought")
    await server.stop()
    await start_server(port=server.port, jwt_secret=(secret := "t" * 32))
    await expect(screen.page.get_by_role("dialog")).to_contain_text("wrong, or has expired")
    await expect(screen.page.locator("html")).not_to_contain_text("private")
    await expect(screen.page).to_have_title("warmchat")
    await screen.sign_in(jwt.encode({"sub": "ann", "exp": time.time() + 3600}, secret))
    await expect(screen.box).to_have_value("half a thought")


async def test_what_an_older_page_saved_carries_over(context, start_server):
    server = await start_server(api_key=KEYS)
    screen = Screen(await context.new_page())
    await screen.page.goto(f"{http_address(server)}/health")
    preferences = {"theme": "dark", "system": "Old", "options": {"max_tokens": 3}, "readAhead": True}
    for area, name, value in [
        ("localStorage", "preferences", preferences),
        ("sessionStorage", "token", "anns-key"),
        ("sessionStorage", "draft.s", ["say older"]),
    ]:
        entry = json.dumps({"version": 1, "value": value})
        await screen.page.evaluate(f"entry => {area}.setItem('warmchat.{name}', entry)", entry)
    await screen.page.goto(f"{http_address(server)}/#s")
    await screen.connected()
    await screen.box.press("Enter")
    await expect(screen.texts).to_have_text(["old"])
    await expect(screen.page.locator("html")).to_have_css("color-scheme", "dark")
    assert "Old" in server.runner.prompts[-1]
