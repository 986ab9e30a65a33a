import pytest
from playwright.async_api import async_playwright

from tests.support.browser import launch_options, watch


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
