"""A reply that fills the model's context says so, and offers a way on that works."""

from playwright.async_api import expect

from tests.support.browser import Screen
from tests.support.extension import open_panel
from tests.support.wire import Wire
from warmchat.client.terminal import describe

FULL = "context is full"


async def test_continue_is_offered_while_older_messages_can_give_way(context, start_server):
    server = await start_server(context=400)
    screen = await Screen.open(context, server)
    await screen.turn(f"say {'x' * 60}")
    await screen.turn("ramble")
    await screen.page.reload()
    reply = screen.replies.last
    await expect(reply).to_contain_text(f"{FULL}. Press Continue")
    await expect(reply).not_to_contain_text("token limit")
    start = (await server.stored("s")).messages[-1]["content"]

    await screen.button("Continue").click()
    await expect(reply).to_contain_text(f"{FULL}. Ask for a shorter answer")
    await expect(screen.button("Continue")).to_have_count(0)
    whole = (await server.stored("s")).messages[-1]["content"]
    assert whole.startswith(start) and len(whole) > len(start) + 120
    await screen.turn("say less")
    await expect(screen.texts.last).to_have_text("less")
    await expect(screen.replies.nth(1)).not_to_contain_text("Ask for")


async def test_a_token_limit_is_blamed_only_if_it_came_first(context, start_server):
    server = await start_server(context=200)
    for session, limit, cause in ("low", 5, "Reached the token limit."), ("high", 5000, FULL):
        reply = await (await Wire.open(server, session)).turn("ramble", max_tokens=limit)
        assert (reply["reason"], "context_full" in reply) == ("length", cause == FULL)
        assert (FULL in describe(reply), "token limit" in describe(reply)) == (cause == FULL, cause != FULL)
        await expect((await Screen.open(context, server, session)).replies).to_contain_text(cause)


async def test_the_panel_names_the_cause_too(extension, start_server, site):
    panel = await open_panel(extension, await start_server(context=1500), site)
    await panel.connected()
    await panel.turn("ramble")
    await expect(panel.replies).to_contain_text(f"{FULL}. Ask for a shorter answer")
