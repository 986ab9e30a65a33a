"""How often a model in the extension follows a changed page: `python -m tests.measure.changed_pages MODEL`."""

import argparse
import asyncio
import tempfile
import threading
from collections import Counter
from pathlib import Path

from playwright.async_api import async_playwright, expect

from tests.support.extension import Extension, open_panel
from tests.support.layouts import prose
from tests.support.page_changes import CHANGES
from tests.support.servers import MeasuredServer
from tests.support.site import Site
from warmchat.bundled import EXTENSION


async def measure(panel, tab, change):
    """Asks the same question at each step, and yields whether the answer has the page's fact and no other."""
    steps = {"at first": change.old, "changed": change.new, "changed again": change.newer, "changed back": change.old}
    for step, fact in steps.items():
        await tab.locator("pre").evaluate("(facts, text) => facts.textContent = text", change.text(fact))
        await panel.turn(change.question)
        answer = await panel.texts.last.inner_text()
        print(f"{change.title}, {step}: {answer[:100]!r}", flush=True)
        yield step, {each for each in steps.values() if each in answer} == {fact}


async def main(folder, model, unpacked):
    right = Counter()
    with MeasuredServer(folder, "--model", model, "--kv-memory", "400MB") as server, Site(folder) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        async with async_playwright() as playwright:
            extension = Extension(playwright.chromium, unpacked, folder / "profile")
            try:
                await extension.attach()
                panel = await open_panel(extension, server, site)
                tab = extension.tab(site.url)
                for number, change in enumerate(CHANGES):
                    html = (
                        f"<title>{change.title}</title><pre>{change.text(change.old)}</pre><h2>Letters</h2>{prose(1)}"
                    )
                    site.put(f"{number}.html", html)
                    await tab.goto(f"{site.url}{number}.html")
                    await panel.button("Read the new page").click()
                    await expect(panel.page.get_by_role("heading", name=change.title)).to_be_visible()
                    right.update({step: int(is_right) async for step, is_right in measure(panel, tab, change)})
            finally:
                extension.close()
    print(*(f"{step}: {count} of {len(CHANGES)}" for step, count in right.items()), sep=", ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--extension", type=Path, default=EXTENSION, help="the folder of another build")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(main(Path(temporary), arguments.model, arguments.extension))
