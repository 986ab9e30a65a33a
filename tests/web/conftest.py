"""The web tests share one browser, and so one event loop. Each has its own context and servers."""

import inspect
import threading

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright

from tests.support.browser import launch_options, watch
from tests.support.extension import Extension, write_out
from tests.support.site import Site
from tests.support.starter import server_starter


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(name, obj):
    if name.startswith("test_") and inspect.iscoroutinefunction(obj):
        pytest.mark.asyncio(loop_scope="session")(obj)


@pytest_asyncio.fixture(loop_scope="session")
async def start_server(tmp_path, caplog):
    async with server_starter(tmp_path, caplog) as start:
        yield start


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def chromium():
    async with async_playwright() as playwright:
        yield playwright.chromium


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def browser(chromium):
    async with await chromium.launch(**launch_options()) as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="session")
async def context(browser, start_server):  # after the servers, so that it closes before them
    context = await browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    faults = watch(context)
    yield context
    for each in browser.contexts:  # a test may have opened more
        await each.close()
    assert not faults


@pytest.fixture
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site")) as site:
        threading.Thread(target=site.serve_forever, args=(0.02,), daemon=True).start()
        yield site
        site.shutdown()


@pytest_asyncio.fixture(loop_scope="session")
async def extension(chromium, start_server, tmp_path):
    assert write_out(tmp_path / "unpacked").returncode == 0
    extension = Extension(chromium, tmp_path / "unpacked", tmp_path / "profile")
    try:
        await extension.attach()
        yield extension
    finally:
        extension.close()
