"""The model picker on the chat page."""

from playwright.async_api import expect

from tests.support.browser import Screen


async def test_a_picked_model_loads_with_progress_and_signs_its_replies(context, start_flock):
    server = await start_flock()
    gate = server.flock.hold_back("birds/b")
    screen = await Screen.open(context, server)
    await screen.turn("who")
    await screen.picker.select_option("birds/b")
    await expect(screen.page.get_by_role("progressbar", name="b: Downloading")).to_have_js_property("position", 0.25)
    await screen.send("who")
    await expect(screen.page.locator(".pending")).to_contain_text("Waiting for the model")
    gate.set()
    await expect(screen.texts).to_have_text(["birds/a", "birds/b"])
    await expect(screen.replies.locator(".model")).to_have_text(["a", "b"])
    await expect(screen.page.get_by_role("progressbar")).to_have_count(0)
    await screen.page.reload()
    await expect(screen.picker).to_have_value("birds/b")
    await screen.picker.select_option("birds/a")
    await screen.button("Regenerate").last.click()
    await expect(screen.texts).to_have_text(["birds/a", "birds/a"])
    await screen.button("Previous version").click()
    await expect(screen.picker).to_have_value("birds/b")


async def test_a_model_can_be_named_and_a_failure_is_explained(context, start_flock):
    screen = await Screen.open(context, await start_flock())

    async def name(model):
        await screen.picker.select_option(label="Another model…")
        await screen.page.get_by_label("Model name").fill(model)
        await screen.page.keyboard.press("Enter")

    for model, cause in (("birds/broken", "its weights are damaged"), ("cats/a", "That model cannot be used")):
        await name(model)
        await expect(screen.alert).to_contain_text(cause)
        await expect(screen.picker).to_have_value("birds/a")
    await name("birds/seeing")
    await screen.turn("who")
    await screen.button("New chat").click()
    await expect(screen.replies).to_have_count(0)
    await expect(screen.picker).to_have_value("birds/seeing")
    await screen.attach("dot.svg", b'<svg xmlns="http://www.w3.org/2000/svg"/>', "image/svg+xml")
    await expect(screen.page.locator(".previews img")).to_have_count(1)
