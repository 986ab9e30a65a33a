"""The machine's Chromium, and the chat page as a user sees it."""

import os
import shutil

from playwright.async_api import expect

from tests.support.needs import missing
from tests.support.servers import PATIENCE
from warmchat.bundled import PAGE

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
# Chromium draws parts of each window as web pages, which take longer to load than ours does.
WINDOW_FEATURES = "WebUIOmniboxPopup,WebUIOmniboxAimPopup,PreloadTopChromeWebUI,InitialWebUI"
# The flag replaces Playwright's own, so it repeats those that delay input or use the network.
PLAYWRIGHT_FEATURES = "PaintHolding,HttpsUpgrades,MediaRouter,OptimizationHints,NetworkTimeServiceQuerying,AimEnabled"
WITHOUT_FEATURES = f"--disable-features={WINDOW_FEATURES},SpareRendererForSitePerProcess,{PLAYWRIGHT_FEATURES}"

expect.set_options(timeout=PATIENCE * 500)


def launch_options(*flags):
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        missing("chromium is not installed; CHROMIUM may name it")
    if not PAGE.exists():
        missing("the web code is not built, which needs Node")
    return {"executable_path": program, "args": [*QUIET, LOOPBACK_ONLY, WITHOUT_FEATURES, *flags]}


def watch(context):
    """A list that gathers uncaught errors and breaches of the content security policy."""
    faults = []
    context.on("weberror", lambda error: faults.append(error.error))
    context.on(
        "console", lambda line: ("Security Policy" in line.text or "Trusted" in line.text) and faults.append(line)
    )
    return faults


def http_address(server):
    return server.url.replace("ws:", "http:")


class Screen:
    """The chat page or the extension's panel."""

    def __init__(self, page):
        self.page = page
        self.box = page.get_by_role("textbox", name="Message", exact=True)
        self.replies = page.get_by_role("article", name="Assistant")
        self.texts = self.replies.locator(".markdown")
        self.questions = page.get_by_role("article", name="You").locator(".bubble")
        self.state = page.locator(".state")
        self.picker = page.get_by_role("combobox", name="Model")
        self.alert = page.get_by_role("alert")

    @classmethod
    async def open(cls, context, server, session="s", connected=True):
        screen = cls(await context.new_page())
        await screen.page.goto(f"{http_address(server)}/#{session}")
        if connected:
            await screen.connected()
        return screen

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    async def connected(self):
        await expect(self.state).to_contain_text("Connected")

    async def sign_in(self, token):
        await self.page.get_by_label("API key or JWT").fill(token)
        await self.button("Connect").click()
        await self.connected()

    async def attach(self, name, data, kind="text/plain"):
        await self.page.locator(".composer input").set_input_files({"name": name, "mimeType": kind, "buffer": data})

    async def send(self, text):
        await self.box.fill(text)
        await self.box.press("Enter")

    async def turn(self, text):
        before = await self.page.locator(".stats").count()
        await self.send(text)
        await expect(self.page.locator(".stats")).to_have_count(before + 1)

    async def settled(self):
        await expect(self.replies.last).to_have_attribute("aria-busy", "false")
