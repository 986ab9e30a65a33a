"""The first token for a question about an attached document, on the chat page: `python -m tests.measure.documents`."""

import asyncio
import random
import tempfile
from pathlib import Path

from playwright.async_api import async_playwright

from tests.measure.long_chats import until_idle
from tests.support.browser import Screen, launch_options
from tests.support.servers import MeasuredServer
from warmchat.bench.texts import passage


async def measure(context, server, number, reads_ahead):
    screen = await Screen.open(context, server, str(number))
    await screen.page.get_by_role("switch").set_checked(reads_ahead)
    await screen.attach("report.txt", passage(random.Random(number), 250).encode())
    await screen.box.press_sequentially("What is the first sentence of this report about?", delay=200)
    await until_idle(server)
    await screen.box.press("Enter")
    await screen.page.wait_for_selector(".markdown p")
    await screen.page.keyboard.press("Escape")
    await screen.settled()
    stats = await screen.page.locator(".stats > *").all_inner_texts()
    print("read ahead:" if reads_ahead else "not read ahead:", *stats)
    await screen.page.close()


async def main(folder):
    with MeasuredServer(folder, "--model", "ibm-granite/granite-4.0-350m") as server:
        async with async_playwright() as playwright:
            context = await (await playwright.chromium.launch(**launch_options())).new_context()
            for number in range(4):
                await measure(context, server, number, number % 2 == 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(main(Path(temporary)))
