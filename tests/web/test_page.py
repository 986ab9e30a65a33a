"""A conversation on the chat page."""

import json
import re
import threading

from playwright.async_api import expect

from tests.support.browser import Screen
from tests.support.parrot import Parrot
from tests.support.proxy import Proxy
from tests.support.servers import until
from tests.support.wire import Wire
from warmchat.client import Sessions

LONG = " ".join(f"word{number}" for number in range(60))
GAP = "view => view.scrollHeight - view.clientHeight - view.scrollTop"


async def test_each_reply_shows_what_it_reused_and_how_fast_it_came(context, start_server):
    server = await start_server(delay=0.001)
    screen = await Screen.open(context, server)
    await screen.turn("say Hello 🦩")
    await screen.turn("say Again")
    await expect(screen.texts).to_have_text(["Hello 🦩", "Again"])
    await expect(screen.box).to_have_value("")
    usage = (await server.stored("s")).messages[-1]["usage"]
    counts = f"{usage['cached_tokens']} reused · {usage['prompt_tokens'] - usage['cached_tokens']} computed"
    await expect(screen.replies.last).to_contain_text(re.compile(counts + r"first token [\d.]+ m?s[\d,.]+ tokens/s"))
    await expect(screen.page.locator(".spoken")).to_have_text("Again")


async def test_a_reload_and_a_second_tab_carry_on_in_mid_reply(context, start_server):
    server = await start_server(delay=0.002)
    server.runner.pause_at = 150
    first = await Screen.open(context, server)
    await first.send(f"say {LONG}")
    await expect(first.texts).to_contain_text("word5")
    await first.box.fill("half a thought")
    await first.page.reload()
    second = await Screen.open(context, server)
    for screen in (first, second):
        await expect(screen.button("Stop")).to_be_visible()
    server.runner.pause_at = None
    await second.settled()
    await second.turn("say from the other tab")
    for screen in (first, second):
        await expect(screen.texts).to_have_text([LONG, "from the other tab"])
    await expect(first.box).to_have_value("half a thought")


async def test_stop_keeps_the_text_and_continue_finishes_it(context, start_server):
    server = await start_server(delay=0.002)
    server.runner.pause_at = 150
    screen = await Screen.open(context, server)
    await screen.send(f"say {LONG}")
    await expect(screen.texts).to_contain_text("word5")
    await until(lambda: server.runner.paused)
    await screen.button("Stop").click()
    await until(lambda: server.backend.sessions._open["default", "s"]._ownership.is_cancelled)
    server.runner.pause_at = None
    await expect(screen.replies).to_contain_text("Stopped.")
    await expect(screen.texts).to_have_text(LONG[:151])
    await screen.button("Continue").click()
    await expect(screen.texts).to_have_text([LONG])
    await expect(screen.replies).to_contain_text("2 / 2")


async def test_edits_and_regenerations_are_branches_with_arrows_between(context, start_server):
    server = await start_server()
    screen = await Screen.open(context, server)
    await screen.turn("say one")
    await screen.turn("say two")
    await screen.button("Regenerate").last.click()
    await expect(screen.replies.last).to_contain_text("2 / 2")
    await screen.button("Edit").first.click()
    await screen.page.get_by_label("Edited message").fill("say uno")
    await screen.page.keyboard.press("Enter")
    await expect(screen.texts).to_have_text(["uno"])
    await screen.button("Previous version").first.press("Enter")
    await expect(screen.texts).to_have_text(["one", "two"])
    await expect(screen.button("Previous version").first).to_be_focused()
    await screen.turn("say three")
    await expect(screen.texts).to_have_text(["one", "two", "three"])
    assert "uno" not in server.runner.prompts[-1]


async def test_settings_reach_the_model_and_outlive_a_reload(context, start_server):
    server = await start_server()
    screen = await Screen.open(context, server)
    await screen.turn("say before")
    await screen.button("Settings").click()
    await screen.page.get_by_label("System prompt").fill("Be brief.\nAlways.")
    await screen.page.get_by_label("Token limit").fill("3")
    await screen.page.get_by_label("Theme").select_option("dark")
    await screen.button("Save").click()
    await screen.button("Regenerate").click()
    await expect(screen.replies).to_contain_text(["2 / 2"])
    await screen.page.reload()
    await screen.connected()
    await screen.turn("say after")
    await expect(screen.texts).to_have_text(["bef", "aft"])
    assert server.runner.prompts[-1].startswith("<|im_start|>system\nBe brief.\nAlways.<|im_end|>")
    assert [message["role"] for message in (await server.stored("s")).messages].count("system") == 1
    await expect(screen.page.locator("html")).to_have_css("color-scheme", "dark")
    await screen.button("Settings").click()
    await expect(screen.page.get_by_label("Theme")).to_have_value("dark")


async def test_a_server_owned_system_prompt_is_not_offered(context, start_server):
    screen = await Screen.open(context, await start_server(system_prompt="secret"))
    await screen.button("Settings").click()
    await expect(screen.page.get_by_role("dialog")).to_contain_text("sets the system prompt itself")
    await expect(screen.page.get_by_label("System prompt")).to_have_count(0)


async def test_a_refusal_is_explained_and_the_typed_text_is_kept(context, start_server):
    screen = await Screen.open(context, await start_server(context=128))
    await screen.send("x" * 200)
    await expect(screen.alert).to_contain_text("too long for this model")
    await expect(screen.box).to_have_value("x" * 200)
    await screen.turn("raise")
    await expect(screen.replies).to_contain_text("The reply failed")
    await expect(screen.alert).to_have_count(0)


async def test_a_message_typed_while_the_server_is_away_is_sent_once_it_is_back(context, start_server):
    server = await start_server()
    screen = await Screen.open(context, server)
    await screen.turn("say one")
    await server.stop()
    await expect(screen.state).to_have_text("Reconnecting…")
    await screen.send("say two")
    await expect(screen.box).to_have_value("say two")
    await start_server(port=server.port)
    await expect(screen.texts).to_have_text(["one", "two"])
    await expect(screen.box).to_have_value("")


async def test_dropped_sockets_do_not_show_in_the_text(context, start_server):
    server = await start_server(delay=0.004)
    async with Proxy(server.port) as proxy:
        screen = await Screen.open(context, proxy)
        await screen.send(f"say {LONG}")
        for word in ("word5", "word15", "word25"):
            await expect(screen.texts).to_contain_text(word)
            proxy.cut()
        await screen.settled()
        await expect(screen.texts).to_have_text([LONG])


async def test_the_model_load_and_a_long_prefill_show_progress(context, start_server):
    parrot, go_on = Parrot(0.05), threading.Event()

    def load(settings, progress, share=None):
        progress("Downloading", 1, 4)
        go_on.wait()
        return parrot.load(settings, progress)

    screen = await Screen.open(context, await start_server(parrot, load), connected=False)
    await expect(screen.page.get_by_role("progressbar", name="Downloading")).to_have_js_property("position", 0.25)
    go_on.set()
    await screen.connected()
    await screen.send("x" * 3000)
    await expect(screen.page.get_by_role("progressbar", name=re.compile(r"Reading [\d,]+ of 3,0"))).to_be_visible()
    parrot.delay = 0


async def test_scrolling_follows_the_reply_unless_the_reader_has_scrolled_up(context, start_server):
    server = await start_server(delay=0.001)
    server.runner.pause_at = 500
    screen = await Screen.open(context, server)
    view = screen.page.get_by_role("region", name="Conversation")
    await screen.send("say " + "\n\n".join(f"p{number}" for number in range(150)))
    await expect(screen.texts).to_contain_text("p70")
    await view.evaluate("() => new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    assert await view.evaluate("view => view.scrollTop") > 1000
    await view.hover()
    await screen.page.mouse.wheel(0, -300)
    await expect(screen.button("Jump to the latest message")).to_be_visible()
    server.runner.pause_at = None
    await screen.settled()
    assert await view.evaluate(GAP) > 1000
    await screen.button("Jump to the latest message").click()
    assert await view.evaluate(GAP) <= 1


async def test_enter_does_not_send_with_shift_or_while_composing(context, start_server):
    server = await start_server()
    screen = await Screen.open(context, server)
    await screen.box.fill("say a")
    await screen.box.press("Shift+Enter")
    devtools = await context.new_cdp_session(screen.page)
    await devtools.send("Input.imeSetComposition", {"text": "にほん", "selectionStart": 3, "selectionEnd": 3})
    await devtools.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 13})
    await devtools.send("Input.insertText", {"text": "日本"})
    await screen.box.press("Enter")
    await screen.settled()
    assert [message["content"] for message in (await server.stored("s")).messages] == ["say a\n日本", "a\n日本"]


async def test_a_delta_leaves_the_other_500_messages_untouched(context, start_server):
    server = await start_server(delay=0.001, context=1024)
    history = [{"role": ("user", "assistant")[n % 2], "content": f"**Message** {n}"} for n in range(500)]
    await (await Wire.open(server)).turn(messages=history, reply=False)
    screen = await Screen.open(context, server)
    await expect(screen.replies.last).to_be_in_viewport()
    await screen.page.evaluate("""() => {
        const earlier = new Set([...document.querySelectorAll("article")].slice(0, -1));
        window.touched = 0;
        const observer = new MutationObserver(() => window.touched++);
        for (const article of earlier) observer.observe(article, {subtree: true, childList: true, characterData: true});
        window.kept = () => [...earlier].every(article => article.isConnected);
    }""")
    await screen.turn(f"say {LONG[:200]}")
    assert await screen.page.evaluate("[touched, kept()]") == [0, True]
    await expect(screen.replies.last).to_contain_text("did not fit the model")


async def test_the_server_reads_what_is_typed_unless_the_switch_is_off(context, start_server):
    server = await start_server(no_read_ahead=False)
    screen, frames = await Screen.open(context, server, connected=False), []
    screen.page.on("websocket", lambda socket: socket.on("framesent", lambda frame: frames.append(frame)))
    await screen.page.reload()
    await screen.connected()
    await screen.box.press_sequentially("say ahead")
    await until(lambda: any("say ahead" in prompt for prompt in server.runner.prompts))
    await screen.box.press("Enter")
    await expect(screen.replies).to_contain_text("· 0 computed")
    await screen.page.get_by_role("switch", name="read as I type").uncheck()
    await screen.box.press_sequentially("say private", delay=20)
    await screen.box.press("Enter")
    await expect(screen.texts).to_have_text(["ahead", "private"])
    assert [json.loads(frame)["type"] for frame in frames if "say p" in frame] == ["send"]


async def test_an_unsent_system_prompt_and_an_open_edit_are_not_lost(context, start_server):
    server = await start_server()
    screen, wire = await Screen.open(context, server), await Wire.open(server)
    await screen.turn("say one")
    await screen.button("Settings").click()
    await screen.page.get_by_label("System prompt").fill("Pirate")
    await screen.button("Save").click()
    await expect(screen.page.locator("button.system")).to_contain_text("Pirate")
    await screen.page.reload()
    await screen.button("Edit").click()
    await screen.page.get_by_label("Edited message").fill("say uno")
    await wire.turn("say elsewhere", parent="root")
    await screen.button("Send edit").click()
    await expect(screen.texts).to_have_text(["uno"])
    await expect(screen.page.get_by_role("article", name="You")).to_be_focused()
    assert "Pirate" in server.runner.prompts[-1]


async def test_on_a_phone_nothing_overflows_and_the_list_is_a_drawer(context, start_server):
    screen = await Screen.open(context, await start_server())
    await screen.page.set_viewport_size({"width": 340, "height": 640})
    wide = "w" * 120
    await screen.turn(f"say {wide}\n\n```\n{wide}\n```\n\n|{wide}|b|\n|-|-|\n|1|2|")
    overflowing = "all => all.filter(element => element.scrollWidth > element.clientWidth).length"
    assert await screen.page.locator("html, main, section, .column").evaluate_all(overflowing) == 0
    await expect(screen.page.get_by_role("navigation")).to_be_hidden()
    await screen.button("Show chats").click()
    await screen.button("New chat").click()
    await expect(screen.page.get_by_role("navigation")).to_be_hidden()
    await expect(screen.replies).to_have_count(0)


async def test_the_place_of_a_summary_is_marked_and_an_erased_message_goes(context, start_server):
    server = await start_server(context=512)
    history = [{"role": ("user", "assistant")[n % 2], "content": f"Message {n:030}"} for n in range(12)]
    await (await Wire.open(server)).turn(messages=history, reply=False)
    stored, sessions = (await server.stored("s")).messages, Sessions(server.url)
    await sessions.update_message("s", stored[9]["id"], summary="They counted.")
    screen = await Screen.open(context, server)
    await screen.turn("say hi")
    assert "They counted." in server.runner.prompts[-1]
    await screen.page.get_by_text("summary of everything above").click()
    await expect(screen.page.locator(f"[id='message-{stored[9]['id']}'] + details p")).to_have_text("They counted.")
    await sessions.erase("s", stored[0]["id"])
    await expect(screen.page.get_by_role("article").first).to_have_text("This message was erased.")
    await expect(screen.page.locator(".summarised")).to_have_count(0)
