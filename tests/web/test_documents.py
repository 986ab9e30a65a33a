"""Text, code, PDF and SVG files on the chat page."""

import base64
import io

from PIL import Image
from playwright.async_api import expect

from tests.support.browser import Screen
from tests.support.parrot import Parrot
from tests.support.pdf import filled_form, pdf_in_chinese, scan
from tests.support.servers import until
from warmchat.protocol.messages import images_in, text_of

ARABIC = "مرحبا بالعالم هذا اختبار رقم 42"
NOT_UTF8 = "It is neither a PDF nor text in UTF-8: if it is text, save it as UTF-8"


async def test_documents_are_read_ahead_and_kept_by_a_reload_and_an_edit(context, start_server):
    server = await start_server(no_read_ahead=False)
    printed = await context.new_page()
    await printed.set_content("<p>First page, naïve.</p><p style='break-before: page'>Second page.</p>")
    screen = await Screen.open(context, server)
    await screen.attach("paper.pdf", await printed.pdf(), "application/pdf")
    await screen.attach("中文.pdf", pdf_in_chinese("你好世界"), "application/pdf")
    await screen.attach("main.ts", "\ufeffconst a = '<b>🦩</b>';".encode(), "video/mp2t")
    names = screen.page.locator(".document bdi")
    await expect(names).to_have_text(["paper.pdf", "中文.pdf", "main.ts"])
    await screen.page.reload()
    await screen.connected()
    await screen.button("Settings").click()
    await screen.page.get_by_label("Token limit").fill("2")
    await screen.button("Save").click()
    await expect(screen.page.get_by_role("dialog")).to_have_count(0)
    await screen.box.fill("Sum up")
    await until(lambda: any("Sum up" in prompt for prompt in server.runner.prompts))
    await screen.box.press("Enter")
    await expect(screen.replies).to_contain_text("· 0 computed")
    for text in ("First page, naïve.\n\nSecond page.", "你好世界", "\nconst a = '<b>🦩</b>';"):
        assert text in server.runner.prompts[-1]
    await expect(screen.questions).to_have_text(["Sum up"])
    await expect(screen.page.get_by_role("heading", level=1)).to_have_text("paper.pdf 中文.pdf main.ts Sum up")

    await screen.button("Edit").click()
    await screen.button("Remove paper.pdf").click()
    await screen.button("Send edit").click()
    await expect(screen.page.get_by_text("2 / 2")).to_be_visible()
    edited = text_of((await server.stored("s")).messages[2])
    assert "你好" in edited and "Second" not in edited and edited.endswith("Sum up")


async def test_a_form_and_an_arabic_pdf_are_shown_as_the_model_gets_them(context, start_server):
    server, printed = await start_server(default_options={"max_tokens": 2}), await context.new_page()
    await printed.set_content(f"<p dir=rtl>{ARABIC}")
    screen = await Screen.open(context, server)
    await screen.attach("form.pdf", filled_form("Name:", "Ada Lovelace"), "application/pdf")
    await screen.attach("رسالة.pdf", await printed.pdf(), "application/pdf")
    texts, shown = ["Name:\nAda Lovelace", ARABIC], screen.page.locator(".document pre")
    await expect(shown).to_have_text(texts)
    await screen.turn("raise")
    assert all(f">\n{text}\n</file>" in server.runner.prompts[-1] for text in texts)
    async with screen.page.expect_download() as started:
        await screen.button("Export").click()
    await screen.page.locator("nav input[type=file]").set_input_files(await (await started.value).path())
    await screen.page.wait_for_url(lambda url: not url.endswith("#s"))
    await screen.connected()
    await expect(shown).to_have_text(texts)


async def test_a_file_that_cannot_be_used_is_explained(context, start_server):
    screen = await Screen.open(context, await start_server(context=1024, max_file="1MB"))
    for name, data, cause in [
        ("scan.pdf", scan(), "It has no text: if it is a scan"),
        ("broken.pdf", b"%PDF-1.4 nothing", "It is damaged"),
        ("empty.txt", b" \n", "It is empty"),
        ("old.txt", "café".encode("cp1252"), NOT_UTF8),
        (
            "wide.txt",
            "text".encode("utf-16-le"),
            "It holds NUL characters, as UTF-16 and binary files do: if it is text, save",
        ),
        ("marked.txt", "中文".encode("utf-16"), NOT_UTF8),
        ("tight.txt", b"x" * 900, "It is too long for this model: the message would take"),
        ("long.txt", b"x" * 2000, "It is too long for this model"),
        ("huge.txt", "é".encode() * 100_001, "It is too long for this model: it reads at most 1,024"),
        ("vast.pdf", b"%PDF-" * 300_000, "It is over 1,"),
    ]:
        await screen.attach(name, data)
        await expect(screen.alert).to_contain_text(f"“{name}” was not attached. {cause}")
    await screen.page.route("**/v1/documents?*", lambda route: route.fulfill(status=413, body="<h1>Too large</h1>"))
    await screen.attach("far.txt", b"text")
    await expect(screen.alert).to_contain_text("“far.txt” was not attached. It is too large for a proxy")
    await expect(screen.page.locator(".document")).to_have_count(0)


async def test_an_svg_is_sent_as_a_picture(context, start_server):
    parrot = Parrot()
    parrot.takes_images = True
    server = await start_server(parrot)
    screen = await Screen.open(context, server)
    svg = b'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 4 2"><rect width="4" height="2" fill="red"/></svg>'
    await screen.attach("flag.svg", svg, "image/svg+xml")
    await expect(screen.page.locator(".previews img")).to_have_count(1)
    await screen.send("raise")
    await expect(screen.replies).to_have_count(1)
    (image,) = images_in((await server.stored("s")).messages[0]["content"])
    drawn = Image.open(io.BytesIO(base64.b64decode(image["url"].partition(",")[2])))
    assert drawn.size == (2048, 1024) and drawn.getpixel((1024, 512))[1] < 15
