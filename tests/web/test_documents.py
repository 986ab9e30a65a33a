"""Text, code, PDF and SVG files on the chat page."""

import base64
import io

from PIL import Image
from playwright.async_api import expect

from tests.support.browser import Screen
from tests.support.parrot import Parrot
from tests.support.pdf import pdf_in_chinese
from tests.support.servers import until
from warmchat.protocol.messages import images_in, text_of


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


async def test_a_file_that_cannot_be_used_is_explained(context, start_server):
    screen = await Screen.open(context, await start_server(context=1024))
    Image.new("RGB", (8, 8)).save(scan := io.BytesIO(), "PDF")
    for name, data, cause in [
        ("scan.pdf", scan.getvalue(), "“scan.pdf” has no text. If it is a scan"),
        ("broken.pdf", b"%PDF-1.4 nothing", "“broken.pdf” cannot be read: it is damaged"),
        ("empty.txt", b" \n", "“empty.txt” has no text"),
        ("old.txt", "café".encode("cp1252"), "“old.txt” is not a PDF, an image or text in UTF-8"),
        ("wide.txt", "text".encode("utf-16-le"), "“wide.txt” is not a PDF"),
        ("tight.txt", b"x" * 900, "“tight.txt” is too long for this model: the message would take"),
        ("long.txt", b"x" * 2000, "“long.txt” is too long for this model"),
        ("huge.txt", "é".encode() * 100_001, "“huge.txt” is too long for this model: it reads at most 1,024"),
    ]:
        await screen.attach(name, data)
        await expect(screen.alert).to_contain_text(cause)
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
