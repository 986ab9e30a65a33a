"""Puts given replies on the chat page."""

from playwright.async_api import expect

from tests.support.browser import Screen
from tests.support.wire import Wire

# A formula is read as it is drawn, without the source that KaTeX hides in it. A list's marker is read from its style.
VISIBLE = """all => all.map(function read(node) {
    if (node.nodeType === Node.TEXT_NODE) return node.data;
    if (node.matches(".katex-mathml")) return "";
    const sign = node.closest(".minus") ? "-" : node.closest(".plus") ? "+" : "";
    const marker = !node.matches("li") ? "" : node.hasAttribute("value") ? `${node.value}.` : sign;
    return marker + [...node.childNodes].map(read).join("");
})"""


async def shown(context, server, replies):
    messages = [{"role": "assistant", "content": text} for text in replies]
    await (await Wire.open(server)).turn(messages=messages, reply=False)
    screen = await Screen.open(context, server)
    await expect(screen.texts).to_have_count(len(replies))
    return screen


async def visible_texts(context, server, replies):
    """Each reply's text, once KaTeX has loaded. Until then every formula shows its source."""
    screen = await shown(context, server, [*replies, "$x^2$"])
    await expect(screen.texts.last.locator(".katex")).to_be_attached()
    return (await screen.texts.evaluate_all(VISIBLE))[:-1]
