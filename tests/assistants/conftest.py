import pytest

from tests.support.shop import Clerk, Shop, shop_settings


@pytest.fixture
async def shop():
    async with Shop().running() as running:
        yield running


@pytest.fixture
def start_shop(shop, start_server, tmp_path):
    """`extra` is further keys for the assistant `support`."""

    async def start(extra="", **changes):
        return await start_server(Clerk(), **shop_settings(tmp_path, shop, extra) | changes)

    return start
