"""Where a file goes on the chat page, and how long an unsent one is kept."""

import asyncio
import base64
import io
import json
import time

import pytest
from PIL import Image
from playwright.async_api import expect

from tests.support.browser import Screen, http_address
from tests.support.parrot import Parrot
from tests.support.proxy import Proxy
from tests.support.servers import until
from tests.support.wire import Wire
from warmchat.protocol.messages import images_in, text_of

KEYS = ["ann=anns-key", "bob=bobs-key"]
DAY = 24 * 3600
GIVE = """(target, [kind, given]) => {
    const files = new DataTransfer();
    for (const [name, type, bytes] of given) files.items.add(new File([new Uint8Array(bytes)], name, {type}));
    const how = {bubbles: true, cancelable: true, clipboardData: files, dataTransfer: files};
    target.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, how));
}"""
STORED_IMAGES = """async () => {
    const result = (request) => new Promise((done) => request.onsuccess = () => done(request.result));
    if (!(await indexedDB.databases()).length) return [];
    const database = await result(indexedDB.open("warmchat"));
    const images = await result(database.transaction("images").objectStore("images").getAll());
    database.close();
    return images.map((bytes) => new TextDecoder().decode(bytes.subarray(0, 1000)));
}"""


def png(side=8):
    """Noise, which does not compress."""
    Image.effect_noise((side, side), 100).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


async def give(target, kind, files):
    given = [[name, "image/png" if name.endswith(".png") else "", list(data)] for name, data in files.items()]
    await target.evaluate(GIVE, [kind, given])


async def expect_stored_images(page, count):
    async with asyncio.timeout(20):
        while len(images := await page.evaluate(STORED_IMAGES)) != count:
            await asyncio.sleep(0.05)
    return images


def files_in(message):
    return [base64.b64decode(image["url"].partition(",")[2]) for image in images_in(message["content"])]


async def with_image(screen, data=None):
    previews = screen.page.locator("footer .previews img")
    before = await previews.count()
    await screen.attach("a.png", data or png(), "image/png")
    await expect(previews).to_have_count(before + 1)


async def reloaded(screen):
    await screen.page.reload()
    await screen.connected()


@pytest.fixture
def start_seeing(start_server):
    parrot = Parrot()
    parrot.takes_images = True
    return lambda **settings: start_server(parrot, default_options={"max_tokens": 2}, **settings)


async def test_every_refusal_shows_and_the_good_files_are_attached(context, start_server):
    screen = await Screen.open(context, await start_server())
    files = {"a.txt": "café".encode("cp1252"), "b.txt": b"fine", "c.png": png(), "d.pdf": b"%PDF-1.4"}
    await give(screen.page.locator("h1"), "drop", files)
    refusals = screen.alert.locator(".refusal")
    await expect(refusals).to_contain_text(["“d.pdf”", "“c.png”", "“a.txt”"])
    await expect(refusals).to_contain_text(["damaged", "reads text only", "save it as UTF-8"])
    await expect(screen.page.locator(".document bdi")).to_have_text(["b.txt"])
    await screen.attach("a.txt", "café".encode())
    await expect(refusals).to_have_count(2)
    await screen.button("Dismiss").click()
    await expect(screen.alert).to_have_count(0)


async def test_files_given_to_an_editor_go_to_its_message_and_outlive_a_reload(context, start_seeing):
    server, image = await start_seeing(), png()
    screen = await Screen.open(context, server)
    page, editor = screen.page, screen.page.locator(".editor")
    await screen.attach("first.txt", b"one")
    await expect(page.locator(".document")).to_have_count(1)
    await screen.turn("raise")
    await screen.button("Edit").click()
    await give(editor.locator("textarea"), "dragover", {"dropped.txt": b"two"})
    await expect(page.locator(".drop")).to_have_text(["Drop files here, to add them to this message"])
    await give(editor.locator("textarea"), "drop", {"dropped.txt": b"two", "bad.txt": b"\xff"})
    await give(editor.locator("textarea"), "paste", {"pasted.png": image})
    await expect(editor.get_by_role("alert")).to_contain_text("bad.txt")
    async with page.expect_file_chooser() as choosing:
        await editor.get_by_role("button", name="Attach files").click()
    await (await choosing.value).set_files({"name": "picked.txt", "mimeType": "text/plain", "buffer": b"three"})
    await give(page.locator("h1"), "drop", {"next.txt": b"four"})
    for _ in range(2):
        await expect(editor.locator(".document bdi")).to_have_text(["first.txt", "dropped.txt", "picked.txt"])
        await expect(editor.locator("img")).to_have_count(1)
        await expect(page.locator("footer .document bdi")).to_have_text(["next.txt"])
        await reloaded(screen)
    await screen.button("Remove picked.txt").click()
    await screen.button("Send edit").click()
    await expect(page.get_by_text("2 / 2")).to_be_visible()
    edited = (await server.stored("s")).messages[2]
    assert (
        text_of(edited) == '<file name="first.txt">\none\n</file>\n\n<file name="dropped.txt">\ntwo\n</file>\n\nraise'
    )
    assert files_in(edited) == [image]
    await expect_stored_images(page, 0)

    await screen.button("Edit").click()
    await give(editor, "drop", {"cancelled.png": png()})
    await expect(editor.locator("img")).to_have_count(2)
    await screen.button("Cancel").click()
    await expect_stored_images(page, 0)
    await screen.button("Edit").click()
    await expect(editor.locator("img")).to_have_count(1)


async def test_what_an_edit_adds_must_fit_beside_what_it_keeps(context, start_seeing):
    server = await start_seeing(context=1024, max_frame="128KB")
    url = "data:image/png;base64," + base64.b64encode(png(270)).decode()
    document = {"type": "text", "text": f'<file name="a.txt">\n{"x" * 450}\n</file>\n\n'}
    await (await Wire.open(server)).turn([{"type": "image_url", "image_url": {"url": url}}, document], max_tokens=1)
    screen = await Screen.open(context, server)
    editor = screen.page.locator(".editor")
    await screen.button("Edit").click()
    await give(editor, "drop", {"b.txt": b"y" * 450, "b.png": png(200)})
    await expect(editor.locator("img")).to_have_count(2)
    await expect(screen.alert).to_contain_text("“b.txt” was not attached. It is too long")
    await editor.locator("textarea").fill("raise")
    await screen.button("Send edit").click()
    await expect(screen.page.get_by_text("2 / 2")).to_be_visible()
    assert len(files_in((await server.stored("s")).messages[2])) == 2


async def test_unsent_images_outlive_a_reload_in_their_order_until_they_are_sent(context, start_seeing):
    server, images = await start_seeing(), [png(), png(), png()]
    screen = await Screen.open(context, server)
    for image in images:
        await with_image(screen, image)
    await screen.attach("last.txt", b"text")
    await screen.button("Remove image 2").click()
    await expect(screen.page.locator(".document")).to_have_count(1)
    assert not [each for each in await expect_stored_images(screen.page, 2) if "image/png" in each]
    await reloaded(screen)
    await expect(screen.page.locator(".previews img")).to_have_count(2)
    await screen.turn("raise")
    sent = (await server.stored("s")).messages[0]
    assert files_in(sent) == [images[0], images[2]] and "last.txt" in sent["content"][2]["text"]
    await expect_stored_images(screen.page, 0)
    await reloaded(screen)
    await expect(screen.page.locator(".previews")).to_have_count(0)


async def test_an_image_that_was_sent_just_before_a_reload_does_not_come_back(context, start_seeing):
    server = await start_seeing()
    async with Proxy(server.port) as proxy:
        screen = await Screen.open(context, proxy)
        await with_image(screen)
        proxy.deaf = True
        await screen.send("raise")
        await until(lambda: server.runner.prompts)
        await screen.page.goto("about:blank")
        proxy.cut()
        proxy.deaf = False
        await screen.page.go_back()
        await expect(screen.questions).to_have_text(["raise"])
        await expect_stored_images(screen.page, 0)
        await expect(screen.page.locator(".previews")).to_have_count(0)


async def test_unsent_images_are_private_and_go_with_their_chat_and_at_sign_out(context, start_seeing):
    server = await start_seeing(api_key=KEYS)
    screen = await Screen.open(context, server, connected=False)
    page = screen.page
    await screen.sign_in("anns-key")
    await screen.turn("say hi")
    await with_image(screen)
    for token, shown in (("bobs-key", 0), ("anns-key", 1)):
        await page.evaluate("sessionStorage.removeItem('warmchat.token')")  # a sign-out would remove the rest
        await page.reload()
        await screen.sign_in(token)
        await screen.box.fill("ready")
        await expect(screen.button("Send")).to_be_enabled()
        await expect(page.locator(".previews img")).to_have_count(shown)

    other = await Screen.open(context, server, "other", connected=False)
    await other.sign_in("anns-key")
    await with_image(other)
    await expect_stored_images(page, 2)
    await screen.button("Delete say hi").press("Enter")
    await screen.button("Delete").click()
    await expect_stored_images(page, 1)
    await other.page.goto(f"{http_address(server)}/health")
    await screen.button("Sign out").click()
    await expect(page.get_by_role("dialog")).to_contain_text("needs a token")
    await expect_stored_images(page, 0)


async def test_a_closed_tabs_images_are_removed_and_an_open_tabs_stay(context, start_seeing):
    server = await start_seeing()
    await context.clock.install(time=time.time())
    closed, staying, away = [await Screen.open(context, server) for _ in range(3)]
    for screen in (closed, staying, away):
        await with_image(screen)
    await closed.page.close()
    await away.page.goto(f"{http_address(server)}/health")
    for days, left in ((1, 3), (3, 1)):
        await context.clock.fast_forward(days * DAY * 1000)
        await expect_stored_images((await Screen.open(context, server)).page, left)
    await reloaded(staying)
    await expect(staying.page.locator(".previews img")).to_have_count(1)
    await away.page.goto(f"{http_address(server)}/#s")
    await expect(away.alert).to_contain_text("An unsent image is no longer")


async def test_images_can_be_sent_where_indexeddb_is_forbidden(context, start_seeing):
    await context.add_init_script("indexedDB.open = () => { throw new DOMException('', 'SecurityError'); }")
    server, image = await start_seeing(), png()
    screen = await Screen.open(context, server)
    await with_image(screen, image)
    await screen.turn("raise")
    assert files_in((await server.stored("s")).messages[0]) == [image]


async def test_a_slow_file_can_be_stopped_or_left_to_be_read_while_another_chat_is_open(context, start_server):
    screen, uploads = await Screen.open(context, await start_server()), asyncio.Queue()
    page = screen.page
    await page.route("**/v1/documents?*", uploads.put)
    await screen.box.fill("say hi")
    await screen.attach("stopped.txt", b"one")
    await uploads.get()
    await expect(screen.button("Send")).to_be_disabled()
    await screen.button("Stop reading").click()
    await expect(screen.button("Send")).to_be_enabled()
    await screen.attach("slow.txt", b"two")
    upload = await uploads.get()
    await screen.button("New chat").click()
    await expect(screen.box).to_have_value("")
    await page.go_back()
    await expect(page.get_by_text("Reading “slow.txt”")).to_be_visible()
    await upload.continue_()
    await expect(page.locator(".document bdi")).to_have_text(["slow.txt"])
    await expect(screen.alert).to_have_count(0)


async def test_the_drafts_and_documents_of_an_older_page_open(context, start_server):
    server = await start_server()
    one, two, three = ({"type": "text", "text": f'<file name="{name}">\n text\r\n\n</file>\n\n'} for name in "abc")
    reply = await (await Wire.open(server)).turn([one, two], max_tokens=1)
    screen = Screen(await context.new_page())
    await screen.page.goto(f"{http_address(server)}/health")
    edits = [[reply["parent"], {"text": "raise", "removed": [0]}]]
    for name, value in (("documents.s", [three]), ("edits.s", [edits])):
        entry = json.dumps({"version": 1, "value": value})
        await screen.page.evaluate(f"entry => sessionStorage.setItem('warmchat.{name}', entry)", entry)
    await screen.page.goto(f"{http_address(server)}/#s")
    await expect(screen.page.locator(".document bdi")).to_have_text(["b", "c"])
    await screen.button("Send edit").click()
    await expect(screen.page.get_by_text("2 / 2")).to_be_visible()
    assert (await server.stored("s")).messages[2]["content"] == [two, {"type": "text", "text": "raise"}]
