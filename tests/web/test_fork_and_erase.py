"""Forking a chat and erasing a message on the chat page."""

from playwright.async_api import expect

from tests.support.browser import Screen

SECRET = "hunter2"
EVERYTHING = "document.documentElement.outerHTML + JSON.stringify([sessionStorage, localStorage])"


async def choose(screen, message, action):
    await message.get_by_role("button", name="More actions").click()
    await screen.page.get_by_role("button", name=action).click()


async def erase(screen, message):
    await choose(screen, message, "Erase message")
    await screen.button("Erase").click()
    await expect(screen.page.get_by_role("dialog")).to_have_count(0)


def questions(screen):
    return screen.page.get_by_role("article", name="You")


async def holds_no_secret(screen):
    for _ in range(100):
        if SECRET not in await screen.page.evaluate(EVERYTHING):
            return True
        await screen.page.wait_for_timeout(100)
    return False


async def test_a_fork_has_the_path_to_its_message_and_leaves_the_original_alone(context, start_server):
    server = await start_server()
    screen = await Screen.open(context, server)
    for word in "one", "two", "three":
        await screen.turn(f"say {word}")
    original = (await server.stored("s")).messages
    await screen.replies.first.get_by_role("button", name="More actions").press("Enter")
    await screen.page.keyboard.press("Enter")
    await expect(screen.texts).to_have_text(["one"])
    await expect(screen.box).to_be_focused()
    await expect(screen.page.get_by_role("navigation").get_by_role("link")).to_have_count(2)
    marked = screen.page.get_by_role("link").filter(has=screen.page.get_by_role("img", name="Fork"))
    await expect(marked).to_have_attribute("aria-current", "page")
    link = screen.page.get_by_role("link", name="Open the original")
    await expect(link).to_have_attribute("href", "#s")
    await screen.turn("say other")
    await expect(link).to_have_count(0)
    assert "two" not in server.runner.prompts[-1] and (await server.stored("s")).messages == original

    await screen.page.go_back()
    await expect(screen.texts).to_have_text(["one", "two", "three"])
    await choose(screen, questions(screen).nth(1), "Fork")
    await screen.button("Get a reply").click()
    await expect(screen.texts).to_have_text(["one", "two"])


async def test_erasing_is_confirmed_and_works_with_the_keyboard(context, start_server):
    server = await start_server()
    screen = await Screen.open(context, server)
    await screen.turn(f"say {SECRET}")
    more, press = screen.replies.get_by_role("button", name="More actions"), screen.page.keyboard.press
    dialog = screen.page.get_by_role("dialog")
    for keys in ["Escape"], ["ArrowDown", "Enter", "Enter"], ["ArrowUp", "Enter", "Tab", "Enter"]:
        assert (await server.stored("s")).messages[-1]["content"] == SECRET
        await more.press("Enter")
        for key in keys:
            await expect(dialog).to_be_visible()
            await press(key)
        await expect(dialog).to_have_count(0)
        await expect(more).to_be_focused()
    await expect(screen.replies).to_contain_text("This message was erased.")
    assert (await server.stored("s")).messages[-1]["erased"]


async def test_nothing_of_an_erased_message_stays_in_any_tab(context, start_server):
    server = await start_server()
    screen = await Screen.open(context, server)
    await screen.button("Token probabilities").click()
    await screen.turn(f"say {SECRET}")
    watching, elsewhere = await Screen.open(context, server), await Screen.open(context, server)
    for tab in watching, elsewhere:
        await tab.button("Edit").click()
    await elsewhere.button("New chat").click()
    await expect(elsewhere.replies).to_have_count(0)
    assert SECRET in await elsewhere.page.evaluate("JSON.stringify(sessionStorage)")

    await erase(screen, questions(screen))
    await erase(screen, screen.replies)
    for tab in screen, watching:
        await expect(tab.page.get_by_text("This message was erased.")).to_have_count(2)
        await expect(tab.page.locator(".tokens")).to_have_count(0)
    for tab in screen, watching, elsewhere:
        assert await holds_no_secret(tab)

    await screen.button("Edit").click()
    await screen.page.get_by_label("Edited message").fill("say better")
    await screen.page.reload()
    await screen.button("Send edit").click()
    await expect(screen.questions).to_have_text(["say better"])


async def test_a_title_from_a_message_with_a_document_goes_with_it(context, start_server):
    server = await start_server()
    screen = await Screen.open(context, server)
    await screen.attach("notes.txt", b"Some notes.")
    await expect(screen.page.locator("footer")).to_contain_text("notes.txt")
    await screen.turn(f"My password is {SECRET}, and this question goes on for longer than a title")
    await expect(screen.page.get_by_role("heading", level=1)).to_contain_text(f"notes.txt My password is {SECRET}")
    await erase(screen, questions(screen))
    assert await holds_no_secret(screen)


async def test_a_failed_erasure_says_so_and_can_be_tried_again(context, start_server):
    screen = await Screen.open(context, await start_server())
    await screen.turn("say hi")
    await screen.page.route("**/messages/*", lambda route: route.abort(), times=1)
    await choose(screen, screen.replies, "Erase message")
    await screen.button("Erase").click()
    await expect(screen.page.get_by_role("dialog").get_by_role("alert")).to_contain_text("cannot be reached")
    await screen.button("Erase").click()
    await expect(screen.replies).to_contain_text("This message was erased.")


async def test_on_a_phone_the_actions_fit_one_row_and_the_menu_fits_the_screen(context, browser, start_server):
    phone = await browser.new_context(viewport={"width": 320, "height": 480}, is_mobile=True, has_touch=True)
    screen = await Screen.open(phone, await start_server(default_options={"max_tokens": 9}))
    await screen.box.fill("ramble")
    await screen.button("Send").tap()
    await screen.button("Regenerate").tap()
    await expect(screen.replies).to_contain_text("2 / 2")
    await expect(screen.button("Continue")).to_be_visible()
    tops = await screen.replies.locator(".actions button").evaluate_all("all => all.map((each) => each.offsetTop)")
    assert len(set(tops)) == 1
    for message in questions(screen), screen.replies:
        await message.get_by_role("button", name="More actions").tap()
        box = await screen.page.get_by_role("dialog").bounding_box()
        assert 0 <= box["x"] <= 320 - box["width"] and 0 <= box["y"] <= 480 - box["height"]
        await screen.page.touchscreen.tap(160, 5)
        await expect(screen.page.get_by_role("dialog")).to_have_count(0)
