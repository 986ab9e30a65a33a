"""The chat page's frame times while a reply streams, in a short chat and a long one: `python -m tests.measure.page`."""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from playwright.async_api import async_playwright

from tests.support.browser import Screen, launch_options
from tests.support.servers import MeasuredServer
from tests.support.wire import Wire

REPLY = "A paragraph with **bold** and `code`.\n\n- one\n- two\n\n```python\ndef f(x):\n    return x + 1\n```\n\n"
RECORD = """() => {
    window.gaps = [];
    let last = performance.now();
    const tick = (now) => { gaps.push(now - last); last = now; requestAnimationFrame(tick); };
    requestAnimationFrame(tick);
}"""


async def measure(context, server, count):
    history = [{"role": ("user", "assistant")[n % 2], "content": ("Why?", REPLY * 2)[n % 2]} for n in range(count)]
    await (await Wire.open(server, str(count))).turn(messages=history, reply=False)
    started = time.perf_counter()
    screen = await Screen.open(context, server, str(count))
    opened = time.perf_counter() - started
    await screen.send(f"say {REPLY * 12}")
    await screen.page.wait_for_selector("[aria-busy=true] .markdown p")
    await screen.page.evaluate(RECORD)
    await asyncio.sleep(2)  # polling the page would cost it frames
    gaps = sorted((await screen.page.evaluate("gaps"))[1:])
    await screen.settled()
    await screen.page.close()
    slow = gaps[len(gaps) * 95 // 100]
    print(f"{count} messages: open in {opened:.2f} s; frames {statistics.median(gaps):.1f} ms, 95% under {slow:.1f} ms")


async def main(folder):
    with MeasuredServer(folder, module="tests.support.parrot") as server:
        async with async_playwright() as playwright:
            context = await (await playwright.chromium.launch(**launch_options())).new_context()
            for count in (2, 500, 4, 502):
                await measure(context, server, count)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(main(Path(temporary)))
