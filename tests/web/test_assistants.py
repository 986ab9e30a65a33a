"""Assistants and their tools in the JavaScript client, the React bindings and the chat page, with a real MCP server."""

import asyncio
import json

import pytest
import pytest_asyncio
from playwright.async_api import expect

from tests.support.browser import Screen, launch_options
from tests.support.node import node
from tests.support.proxy import Proxy
from tests.support.react_app import ReactApp, bundle
from tests.support.servers import REPOSITORY, until
from tests.support.shop import ANSWER, PRIVATE, Clerk, Shop, calling, shop_settings, token


@pytest_asyncio.fixture(loop_scope="session")
async def shop():
    async with Shop().running() as running:
        yield running


@pytest.fixture
def start_shop(shop, start_server, tmp_path):
    return lambda **changes: start_server(Clerk(), **shop_settings(tmp_path, shop) | changes)


async def run(server, body, **given):
    """Runs a function's body in Node, with a bound token, and returns what it returns."""
    launch_options()
    source = f"""import {{connect}} from "warmchat-client";
        const given = {json.dumps(given)};
        const open = (more) => connect("{server.url}", {{token: "{token()}", session: "s", ...more}});
        const until = (chat, holds) => new Promise((resolve) => {{
            chat.subscribe(() => holds() && resolve());
            if (holds()) resolve();
        }});
        console.log(JSON.stringify(await (async () => {{ {body} }})()));
        process.exit();"""
    return json.loads(await node(REPOSITORY / "web", source))


async def test_one_reply_spans_its_steps_and_a_new_connection(start_shop, shop):
    script = """let saved; const storage = {load: () => saved, save: (cursor) => { saved = cursor; }};
        const first = await open({storage}), statuses = new Set();
        await first.send(given.message);
        await until(first, () => first.tools[0]?.status === "confirm");
        first.close();
        const chat = await open({storage}), [reply] = chat.restored, read = {reasoning: "", text: ""};
        chat.subscribe(() => chat.tools.forEach(({status}) => statuses.add(status)));
        chat.confirm(chat.tools[0].call, true);
        for await (const {kind, text} of reply.withReasoning()) read[kind] += text;
        const steps = chat.steps(reply.messageId).map(({role, hidden}) => hidden ? "hidden" : role);
        const kept = await reply.interrupt("One");
        return [read, [...statuses], steps, reply.partialCalls, chat.tools, kept.content, chat.clientOptions];"""
    message = calling(("refund", "7"), text="<think>hmm</think>One moment.")
    assert await run(await start_shop(), script, message=message) == [
        {"reasoning": "hmm", "text": f"One moment.\n\n{ANSWER}"},
        ["confirm", "running", "done"],
        ["assistant", "hidden", "assistant"],
        [],
        [],
        "One",
        ["max_tokens"],
    ]
    assert shop.orders == [("refund", "7")]


async def test_a_turn_that_interrupts_a_waiting_call_goes_after_its_result(start_shop, shop):
    script = """const chat = await open();
        await chat.send(given.message);
        await until(chat, () => chat.tools.length);
        await (await chat.send("say never mind", {interrupt: true})).result();
        return chat.history().map(({role}) => role);"""
    roles = await run(await start_shop(), script, message=calling(("refund", "7")))
    assert roles == ["user", "assistant", "tool", "assistant", "user", "assistant"] and not shop.calls


@pytest.mark.parametrize("module", ["react", "ai-sdk"])
async def test_a_react_app_confirms_a_call_after_a_reload(context, start_shop, shop, site, tmp_path_factory, module):
    server = await start_shop(allow_origin=[site.url.rstrip("/")])
    script = await asyncio.to_thread(bundle, tmp_path_factory.mktemp("app"), module, token())
    app = await ReactApp.open(context, site, script, server)
    await app.send(calling(("refund", "7")).replace("\n", " "))
    await expect(app.button("Allow refund")).to_be_visible()
    await app.page.reload()
    await app.button("Allow refund").click()
    await expect(app.texts.last).to_have_text(ANSWER)
    await expect(app.button("Regenerate")).to_be_visible()
    await expect(app.button("Allow refund")).to_have_count(0)
    await app.send("say next")
    await expect(app.texts.last).to_have_text("next")
    assert shop.orders == [("refund", "7")]
    assert "Refunded 7." in server.runner.prompts[-1] and ANSWER in server.runner.prompts[-1]


async def test_the_page_asks_before_a_call_and_resends_the_answer(context, start_shop, shop):
    server = await start_shop()
    async with Proxy(server.port) as proxy:
        screen = await Screen.open(context, proxy, connected=False)
        await screen.sign_in(token())
        await screen.send(calling(("find_order", "slow"), ("refund", "<b>7</b>"), text="One moment."))
        question = screen.page.get_by_role("group", name="Run refund?")
        await expect(question).to_contain_text("<b>7</b>")
        await screen.page.reload()
        await expect(screen.page.locator("footer")).to_contain_text("find_order is running")
        proxy.is_refusing = True
        proxy.cut()
        await expect(screen.state).to_contain_text("Reconnecting")
        await screen.button("Yes").click()
        await expect(screen.button("No")).to_be_disabled()
        proxy.is_refusing = False
        await until(lambda: ("refund", "<b>7</b>") in shop.orders)
        shop.is_open.set()
        await expect(screen.texts.last).to_contain_text(ANSWER)
        await screen.settled()
        await expect(screen.page.get_by_role("article", name="Tool result")).to_contain_text(["is not shown"] * 2)

        await screen.send(calling(("refund", "8")))
        await screen.button("No").click()
        await expect(screen.texts.filter(has_text=ANSWER)).to_have_count(2)
        assert len(shop.calls) == 2 and PRIVATE not in await screen.page.content()


async def test_the_page_begins_a_chat_with_the_picked_assistant(context, start_shop):
    server = await start_shop()
    screen = await Screen.open(context, server, connected=False)
    await screen.sign_in(token(assistant="*"))
    picker = screen.page.get_by_role("combobox", name="Assistant")
    await picker.select_option("sales")
    await screen.turn("say Bells")
    assert "You sell." in server.runner.prompts[-1]
    await expect(picker).to_have_count(0)
    await expect(screen.page.locator(".subtitle")).to_contain_text("sales")


async def test_a_bound_token_can_continue_fork_and_erase_and_is_told_what_it_cannot_do(context, start_shop):
    server = await start_shop()
    screen = await Screen.open(context, server, connected=False)
    page = screen.page
    await screen.sign_in(token())
    await screen.button("Settings").click()
    await page.get_by_label("Temperature").fill("1")
    await screen.button("Save").click()
    await expect(screen.alert).to_contain_text("“Temperature” cannot be used: this assistant does not let you set it")
    await page.get_by_label("Temperature").fill("")
    await page.get_by_label("Token limit").fill("30")
    await screen.button("Save").click()
    await expect(page.get_by_role("dialog")).to_have_count(0)
    await screen.turn(f"say <think>Hm</think>{'a' * 40}")
    await expect(screen.replies).to_contain_text("Reasoning")
    await screen.button("Continue").click()
    await expect(screen.replies).to_contain_text("2 / 2")

    await screen.replies.get_by_role("button", name="More actions").click()
    await screen.button("Fork a new chat from here").click()
    await expect(page.get_by_role("link", name="Open the original")).to_be_visible()
    await screen.replies.get_by_role("button", name="More actions").click()
    await screen.button("Erase message…").click()
    await screen.button("Erase").click()
    await expect(screen.replies).to_contain_text("This message was erased.")
    file = {"name": "chat.json", "mimeType": "application/json", "buffer": b'[{"role": "user", "content": "x"}]'}
    await page.locator("nav input[type=file]").set_input_files(file)
    await expect(screen.alert).to_contain_text("cannot import chats")


async def test_a_bound_token_can_attach_a_document_on_the_page(context, start_shop):
    screen = await Screen.open(context, await start_shop(), connected=False)
    await screen.sign_in(token())
    await screen.attach("receipt.txt", b"Order 1")
    await expect(screen.page.locator(".document pre")).to_have_text("Order 1")
