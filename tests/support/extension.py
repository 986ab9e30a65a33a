"""The unpacked extension in a Chromium of its own, which can be left with no debugger attached."""

import asyncio
import os
import subprocess
import sys

from playwright.async_api import expect

from tests.support.browser import Screen, launch_options, watch
from tests.support.servers import PATIENCE, until
from warmchat.bundled import EXTENSION_ORIGIN

ARTICLE = "Flamingos are pink because of what they eat. " * 8
BIRDS = f"<title>Birds</title><nav>Menu</nav><main><p>{ARTICLE}</p><p id=last>They sleep on one leg.</p></main>"


class Extension:
    def __init__(self, chromium, unpacked, profile):
        options = launch_options(f"--load-extension={unpacked}", "--enable-unsafe-extension-debugging")
        flags = ["--headless", "--no-first-run", "--remote-debugging-port=0", f"--user-data-dir={profile}"]
        flags += ["--no-sandbox"] * (os.geteuid() == 0)
        command = [options["executable_path"], *options["args"], *flags, "--window-size=1200,800", "about:blank"]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self._chromium, self._port_file = chromium, profile / "DevToolsActivePort"
        self._faults = []

    async def attach(self):
        await until(lambda: self._port_file.exists() and "\n" in self._port_file.read_text())
        port, path = self._port_file.read_text().split()
        self._browser = await self._chromium.connect_over_cdp(f"ws://127.0.0.1:{port}{path}")
        self.context = self._browser.contexts[0]
        self._faults.append(watch(self.context))
        self._devtools = await self._browser.new_browser_cdp_session()

    async def detach(self):
        await self._browser.close()

    def close(self):
        self._process.terminate()
        self._process.wait()
        assert not any(self._faults)

    async def target(self, kind, part):
        async with asyncio.timeout(PATIENCE):
            while True:
                for target in (await self._devtools.send("Target.getTargets", {"filter": [{"type": kind}]}))[
                    "targetInfos"
                ]:
                    if part in target["url"]:
                        return target["targetId"]
                await asyncio.sleep(0.05)

    async def set_options(self, url, token=""):
        await self.target("service_worker", EXTENSION_ORIGIN)
        page = await self.context.new_page()
        await page.goto(f"{EXTENSION_ORIGIN}/options.html")
        await page.get_by_label("Server address").fill(url)
        await page.get_by_label("Token").fill(token)
        await page.get_by_role("button", name="Save").click()
        await expect(page.get_by_role("status")).to_contain_text("aved")
        outcome = await page.get_by_role("status").inner_text()
        await page.close()
        return outcome

    async def click_toolbar_button(self, url):
        """Returns the real side panel."""
        extension, tab = EXTENSION_ORIGIN.rpartition("/")[2], await self.target("tab", url)
        await self._devtools.send("Extensions.triggerAction", {"id": extension, "targetId": tab})
        await self.target("page", "panel.html")
        await self.detach()  # Playwright sees a panel only if it was open before it attached
        await self.attach()
        return self.panel()

    def tab(self, url):
        return next(page for page in self.context.pages if page.url.startswith(url))

    def panel(self):
        return Screen(next(page for page in self.context.pages if "panel.html" in page.url))

    async def panels(self, count):
        """The panels of several tabs, once all are open."""
        async with asyncio.timeout(PATIENCE):
            while len(pages := [page for page in self.context.pages if "panel.html" in page.url]) < count:
                await self.detach()
                await self.attach()
        return [Screen(page) for page in pages]

    async def kill_worker(self):
        worker = await self.target("service_worker", EXTENSION_ORIGIN)
        await self._devtools.send("Target.closeTarget", {"targetId": worker})


def write_out(folder):
    launch_options()
    return subprocess.run([sys.executable, "-m", "warmchat", "extension", folder], capture_output=True, text=True)


async def open_panel(extension, server, site, token="", html=BIRDS):
    site.put("index.html", html)
    await extension.set_options(server.url, token)
    await extension.context.pages[0].goto(site.url)
    return await extension.click_toolbar_button(site.url)


async def only_session(server):
    (summary,) = (await server.http.get("/v1/sessions")).json()["sessions"]
    return (await server.stored(summary["id"])).messages


async def text_read(panel):
    await expect(panel.page.locator(".page-text")).to_be_visible()
    return await panel.page.locator(".page-text p").text_content()
