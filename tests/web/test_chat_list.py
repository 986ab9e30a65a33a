"""The chat page's list of conversations, its files and its token."""

import json

from playwright.async_api import expect

from tests.support.browser import Screen
from tests.support.wire import Wire


def chats(screen):
    return screen.page.get_by_role("navigation").get_by_role("link")


async def bring(screen, content):
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    file = {"name": "chat.json", "mimeType": "application/json", "buffer": data}
    await screen.page.locator("nav input[type=file]").set_input_files(file)


def tree(session):
    by_id = {message["id"]: message for message in session["messages"]}

    def path(end):
        return () if end == "root" else (*path(by_id[end]["parent"]), by_id[end]["role"], by_id[end]["content"])

    return session["title"], path(session["head"]), [path(end) for end in by_id]


async def test_chats_are_made_renamed_and_deleted_in_every_tab(context, start_server):
    server = await start_server()
    screen, other = await Screen.open(context, server), await Screen.open(context, server)
    await screen.turn("say first")
    await screen.button("New chat").click()
    await expect(screen.replies).to_have_count(0)
    await screen.connected()
    await screen.turn("say second")
    await expect(chats(other)).to_have_text(["say second", "say first"])
    await screen.button("Rename say first").press("Enter")
    await expect(screen.page.get_by_label("Title")).to_be_focused()
    await screen.page.keyboard.insert_text("Kept 🦩")  # over the old title, which is selected
    await screen.page.keyboard.press("Enter")
    await expect(other.page).to_have_title("Kept 🦩 · warmchat")
    await chats(screen).last.click()
    await expect(screen.texts).to_have_text(["first"])
    await screen.button("Delete Kept 🦩").press("Enter")
    await screen.button("Delete").click()
    await expect(other.alert).to_contain_text("This chat was deleted.")
    for each in (screen, other):
        await expect(chats(each)).to_have_text(["say second"])
        await expect(each.replies).to_have_count(0)
    assert await server.stored("s") is None


async def test_older_chats_are_a_click_away(context, start_server):
    server = await start_server()
    for number in range(103):
        await (await Wire.open(server, f"s{number}")).turn(f"chat {number}", reply=False)
    screen = await Screen.open(context, server, "s0")
    await expect(chats(screen)).to_have_count(100)
    await expect(screen.page.get_by_role("heading", level=1)).to_have_text("chat 0")
    await screen.button("Show older chats").click()
    await expect(chats(screen).last).to_have_text("chat 0")


async def test_an_export_imports_with_its_branches_head_and_title(context, start_server):
    server = await start_server()
    wire = await Wire.open(server)
    first = await wire.turn(messages=[{"role": "system", "content": "Hi."}, {"role": "user", "content": "say a"}])
    await wire.turn("say b 🦩")
    await wire.turn("say c", parent=first["id"])
    await wire.turn("say b 🦩", parent=first["id"], reply=False)
    await server.http.patch("/v1/sessions/s", json={"title": "My / chat"})
    screen = await Screen.open(context, server)
    async with screen.page.expect_download() as started:
        await screen.button("Export").click()
    download = await started.value
    assert download.suggested_filename == "My-chat.json"
    await bring(screen, b"\xef\xbb\xbf" + (await download.path()).read_bytes().replace(b"\n", b"\r\n"))
    await expect(chats(screen)).to_have_count(2)
    original, copy = [await server.http.get(f"/v1/sessions/{name}") for name in ("s", screen.page.url.split("#")[1])]
    assert copy.json()["id"] != "s" and tree(copy.json()) == tree(original.json())


async def exported(screen):
    async with screen.page.expect_download() as started:
        await screen.button("Export").click()
    return (await (await started.value).path()).read_bytes()


async def test_a_second_export_equals_the_first(context, start_flock):
    server = await start_flock(context=400)
    wire = await Wire.open(server)
    first = await wire.turn("say a", options={"model": "birds/b"})
    second = await wire.turn(parent=first["parent"], options={"model": "birds/c"})
    secrets = [await wire.turn(f"secret {number}", parent=first["id"], reply=False) for number in range(2)]
    later = await wire.turn("say b")
    await wire.turn("say long", max_tokens=2)
    await wire.turn("ramble", max_tokens=999, options={"model": "birds/a"})
    await wire.turn("secret 0", parent=first["id"], reply=False)
    for secret in secrets:
        (await server.http.delete(f"/v1/sessions/s/messages/{secret['id']}")).raise_for_status()
    for message, change in (first, {"summary": "One"}), (later, {"summary": "Two"}), (second, {"metadata": {"a": 1}}):
        (await server.http.patch(f"/v1/sessions/s/messages/{message['id']}", json=change)).raise_for_status()
    (await server.http.patch("/v1/sessions/s", json={"metadata": {"b": 2}})).raise_for_status()
    screen = await Screen.open(context, server)
    await bring(screen, file := await exported(screen))
    await screen.page.wait_for_url(lambda url: not url.endswith("#s"))
    original = (await server.http.get("/v1/sessions/s")).json()
    del original["id"], original["updated"]
    assert (
        json.loads(await exported(screen)) == json.loads(file) == {"format": "warmchat.chat", "version": 1} | original
    )
    assert all(f'"{field}"'.encode() in file for field in ("summary", "erased", "length", "context_full", "birds/c"))

    first_copy = screen.page.url
    await bring(screen, (await server.http.get("/v1/sessions/s")).content)
    await screen.page.wait_for_url(lambda url: url != first_copy)
    await expect(screen.page.locator("nav [aria-current]")).to_have_attribute(
        "href", f"#{screen.page.url.split('#')[1]}"
    )
    assert json.loads(await exported(screen)) == json.loads(file)

    await bring(screen, file.replace(b"birds/c", b"cats/c"))
    await expect(screen.alert).to_contain_text("does not have cats/c")
    copy = (await server.stored(screen.page.url.split("#")[1])).messages
    assert [each["options"]["model"] for each in copy if "options" in each] == ["birds/b", "", "birds/a"]


async def test_deleting_a_chat_removes_what_was_typed_in_it(context, start_server):
    screen = await Screen.open(context, await start_server())
    await screen.turn("say hi")
    await screen.box.fill("A private draft")
    assert "private" in await screen.page.evaluate("JSON.stringify(sessionStorage)")
    await screen.button("Delete say hi").press("Enter")
    await screen.button("Delete").click()
    await screen.page.wait_for_url(lambda url: not url.endswith("#s"))
    assert "private" not in await screen.page.evaluate("JSON.stringify(sessionStorage)")


async def test_a_plain_list_imports_and_a_bad_file_leaves_nothing_behind(context, start_server):
    server = await start_server()
    screen = await Screen.open(context, server)
    many = [{"role": ("user", "assistant")[n % 2], "content": f"m{n}"} for n in range(300)]
    faults = {
        "not JSON": b"hello",
        "has no id": [{"parentId": None, "role": "user", "content": "x"}],
        "no list of messages": {"chat": []},
        "format 2": {"format": "warmchat.chat", "version": 2, "messages": many},
        "parent of message 1": [{"id": "a", "parent": "b", "role": "user", "content": "x"}],
        "Message 301, role": [*many, {"role": "robot", "content": "x"}],
    }
    for cause, content in faults.items():
        await bring(screen, content)
        await expect(screen.alert).to_contain_text(cause)
    for encoding, word in ("cp1252", "café"), ("utf-16", "café"), ("utf-16-le", "tea"):
        await screen.button("Dismiss").click()
        await bring(screen, f'[{{"role": "user", "content": "{word}"}}]'.encode(encoding))
        await expect(screen.alert).to_contain_text("Save it as UTF-8")
    assert (await server.http.get("/v1/sessions")).json()["sessions"] == []
    await bring(screen, {"messages": many})
    await expect(screen.texts.last).to_have_text("m299")


async def test_the_page_asks_for_a_token_when_the_server_needs_one(context, start_server):
    server = await start_server(api_key=["ann=right"])
    screen = await Screen.open(context, server, connected=False)
    for token in ("wrong", "right"):
        await screen.page.get_by_label("API key or JWT").fill(token)
        await screen.button("Connect").click()
        if token == "wrong":
            await expect(screen.page.get_by_role("dialog")).to_contain_text("wrong, or has expired")
    await screen.connected()
    await screen.turn("say in")
    await screen.page.reload()
    await expect(chats(screen)).to_have_text(["say in"])
    assert await server.stored("s", "ann") and "right" not in await screen.page.evaluate("JSON.stringify(localStorage)")
    await screen.button("Sign out").click()
    await expect(screen.page.get_by_role("dialog")).to_contain_text("needs a token")
    await expect(chats(screen)).to_have_count(0)


async def test_a_search_shows_snippets_and_leads_to_the_message_on_its_branch(context, start_server):
    server = await start_server()
    wire = await Wire.open(server, "birds")
    await wire.turn("say Herons")
    await wire.turn("say <b>Flamingos</b> are pink", max_tokens=99)
    await wire.turn("say Owls", parent="root")
    screen = await Screen.open(context, server)
    await screen.turn("say other")
    search = screen.page.get_by_role("searchbox")
    await search.fill("nothing")
    await expect(screen.page.get_by_role("navigation")).to_contain_text("No chat has those words.")
    await expect(screen.page.get_by_role("heading", level=1)).to_have_text("say other")
    await search.fill("PINK flamingo")
    await expect(chats(screen)).to_contain_text(["<b>Flamingos</b> are pink"])
    await chats(screen).click()
    await expect(screen.texts).to_have_text(["Herons", "<b>Flamingos</b> are pink"])
    await search.fill("")
    await expect(chats(screen)).to_have_count(2)
