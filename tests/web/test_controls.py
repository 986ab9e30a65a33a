"""Images, reasoning, tools, token probabilities and further options on the chat page."""

import base64
import io
import json
import random

from PIL import ExifTags, Image
from playwright.async_api import expect

from tests.support.browser import Screen
from tests.support.parrot import Parrot
from tests.support.thinker import Thinker
from tests.support.wire import Wire
from warmchat.protocol.messages import images_in

GIVE = """([kind, bytes]) => {
    const files = new DataTransfer();
    const how = {bubbles: true, cancelable: true, clipboardData: files, dataTransfer: files};
    files.items.add(new File([new Uint8Array(bytes)], "given.png", {type: "image/png"}));
    document.querySelector("textarea").dispatchEvent(new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, how));
}"""


def saved(image, kind, **details):
    image.save(file := io.BytesIO(), kind, **details)
    return file.getvalue()


def sideways_photo():
    """Noise, so that it is large, with a red band that is at the top once it is turned upright."""
    photo = Image.frombytes("RGB", (600, 400), random.Random(0).randbytes(600 * 400 * 3))
    photo.paste("red", (0, 0, 100, 400))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(photo, "JPEG", quality=95, exif=exif)


async def test_images_are_fitted_to_a_frame_and_kept_by_edit_regenerate_export_and_import(context, start_server):
    parrot, sent = Parrot(), []
    parrot.takes_images = True
    server = await start_server(parrot, max_frame="64KB")
    context.on(
        "page",
        lambda page: page.on("websocket", lambda socket: socket.on("framesent", lambda frame: sent.append(frame))),
    )
    screen = await Screen.open(context, server)
    page, small = screen.page, saved(Image.new("RGB", (8, 8), "blue"), "PNG")
    await page.evaluate(GIVE, ["paste", list(b"not an image")])
    await expect(screen.alert).to_contain_text("“given.png” was not attached. It is not an image")
    await page.evaluate(GIVE, ["drop", list(saved(Image.new("RGB", (8, 8)), "GIF"))])
    await page.evaluate(GIVE, ["paste", list(small)])
    photo = {"name": "photo.jpg", "mimeType": "image/jpeg", "buffer": sideways_photo()}
    await page.locator(".composer input").set_input_files(photo)
    await expect(page.locator(".previews img")).to_have_count(3)
    await screen.button("Remove image 1").click()
    await expect(page.locator(".previews img")).to_have_count(2)
    await screen.box.press_sequentially("raise", delay=60)
    assert not [frame for frame in sent if "image_url" in frame and '"text"' in frame]

    await screen.button("Settings").click()
    await page.get_by_label("Token limit").fill("2")
    await screen.button("Save").click()
    await screen.turn("Look")
    await expect(page.locator(".previews")).to_have_count(0)
    await screen.button("Edit").click()
    await page.get_by_label("Edited message").fill("Look again")
    await page.keyboard.press("Enter")
    await expect(screen.questions).to_have_text(["Look again"])
    await screen.button("Regenerate").click()
    await expect(screen.replies).to_contain_text("2 / 2")
    async with page.expect_download() as started:
        await screen.button("Export").click()
    await page.locator("nav input[type=file]").set_input_files(await (await started.value).path())
    await page.wait_for_url(lambda url: not url.endswith("#s"))
    await expect(page.locator("article img").first).to_have_js_property("naturalWidth", 8)

    copy = (await server.stored(page.url.split("#")[1])).messages
    first, edited = [images_in(message["content"]) for message in copy if message["role"] == "user"]
    untouched, scaled = [base64.b64decode(image["url"].partition(",")[2]) for image in edited]
    upright = Image.open(io.BytesIO(scaled))
    red, green, _ = upright.getpixel((upright.width - 5, 5))
    assert first == edited and untouched == small
    assert upright.width < upright.height < 600 and red > 240 and green < 15


async def test_answer_now_is_offered_while_the_model_reasons(context, start_server):
    screen = await Screen.open(context, await start_server(Thinker(delay=0.05)))
    await screen.send("think")
    await screen.button("Answer now").click()
    await expect(screen.texts).to_contain_text("Forty-two")
    await expect(screen.button("Answer now")).to_have_count(0)
    await expect(screen.replies).to_be_focused()


async def test_a_text_model_shows_reasoning_tools_and_probabilities_and_turns_images_down(context, start_server):
    server = await start_server()
    screen = await Screen.open(context, server)
    page = screen.page
    await page.evaluate(GIVE, ["paste", [0]])
    await expect(screen.alert).to_contain_text("cannot take images")
    await expect(page.locator(".previews")).to_have_count(0)

    tools = [{"type": "function", "function": {"name": "f"}}]
    await screen.button("Settings").click()
    await page.get_by_text("More options").click()
    await page.get_by_label("Banned words").fill("No\n")
    await page.get_by_label("as JSON").fill("[")
    await screen.button("Save").click()
    await page.get_by_label("as JSON").fill(json.dumps({"tools": tools}))
    await screen.button("Save").click()
    await screen.turn('say <think><b>why</b></think>So<tool_call>{"name": "f", "arguments": {"x": "<i>"}}</tool_call>')
    await expect(screen.texts).to_have_text(["So"])
    await expect(page.locator(".reasoning p")).to_be_hidden()
    await page.get_by_text("Reasoning", exact=True).press("Enter")
    await expect(page.locator(".reasoning p")).to_have_text("<b>why</b>", use_inner_text=True)
    await expect(page.locator(".tool-use")).to_have_text(' Calls f{"x": "<i>"}')

    call = (await server.stored("s")).messages[-1]["tool_calls"][0]
    result = {"role": "tool", "tool_call_id": call["id"], "content": "<u>42</u>"}
    await (await Wire.open(server)).turn(messages=[result], reply=False)
    await expect(page.get_by_role("article", name="Tool result")).to_have_text(" Result of f<u>42</u>")

    await screen.button("Token probabilities").click()
    await screen.turn("say ab No")
    tokens = page.get_by_role("listbox", name="Tokens")
    await expect(tokens).to_contain_text("ab N")
    await expect(tokens).not_to_contain_text("ab No")
    for key in ("Home", "ArrowRight"):
        await tokens.press(key)
    await expect(page.get_by_role("option", selected=True)).to_have_accessible_name("b, 100.0%")
    await expect(page.get_by_role("row")).to_have_count(5)
    await expect(page.get_by_role("row").first).to_have_text("b chosen100.0%")

    async with page.expect_download() as started:
        await screen.button("Export").click()
    await page.locator("nav input[type=file]").set_input_files(await (await started.value).path())
    await page.wait_for_url(lambda url: not url.endswith("#s"))
    copy = (await server.stored(page.url.split("#")[1])).messages
    assert next(message["options"] for message in copy if "options" in message) == {"tools": tools}
