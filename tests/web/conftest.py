import threading

import pytest
from playwright.async_api import async_playwright

from tests.support.browser import launch_options, watch
from tests.support.site import Site


@pytest.fixture
async def chromium():
    async with async_playwright() as playwright:
        yield playwright.chromium


@pytest.fixture
async def context(chromium, start_server):  # after the servers, so that it closes before them
    browser = await chromium.launch(**launch_options())
    context = await browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    faults = watch(context)
    yield context
    await browser.close()
    assert not faults


@pytest.fixture
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site")) as site:
        threading.Thread(target=site.serve_forever, args=(0.02,), daemon=True).start()
        yield site
        site.shutdown()
