"""`examples/shop`: its own backend, page and assistants' file, with a scripted model."""

import os
import socket
import subprocess
import sys

import pytest
from playwright.async_api import expect

from tests.support.chat_templates import TEMPLATES
from tests.support.servers import REPOSITORY, free_port, until
from tests.support.shop import ANSWER, SECRET, Clerk, calling, token
from tests.support.wire import Wire
from warmchat.assistants import toolbox

EXAMPLE = REPOSITORY / "examples" / "shop"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize("shop_token", ["right", "wrong"])
async def test_the_shop_refunds_only_for_its_chat_server_and_the_orders_owner(
    context, start_server, tmp_path, monkeypatch, shop_token
):
    port, file = free_port(), tmp_path / "assistants.toml"
    file.write_text((EXAMPLE / "assistants.toml").read_text().replace("9000", str(port)))
    monkeypatch.setenv("SHOP_TOKEN", shop_token)
    monkeypatch.setattr(toolbox, "RETRY_SECONDS", 0)  # the backend starts after the server
    site = f"http://127.0.0.1:{port}"
    server = await start_server(
        Clerk(), assistants=file, jwt_secret=SECRET, chat_template=TEMPLATES["Hermes"], allow_origin=[site]
    )
    variables = {"WARMCHAT_JWT_SECRET": SECRET, "SHOP_TOKEN": "right", "SHOP_PORT": str(port)}
    variables["CHAT_URL"] = f"http://127.0.0.1:{server.port}"
    with subprocess.Popen([sys.executable, EXAMPLE / "backend.py"], env=os.environ | variables) as backend:
        try:
            await until(lambda: is_listening(port))
            page = await context.new_page()
            await page.goto(site)
            await page.get_by_label("Your question").fill(calling(("refund", "1001")).replace("\n", " "))
            await page.get_by_role("button", name="Send").click()
            await expect(page.get_by_text("Run refund")).to_be_visible()
            await page.reload()
            await page.get_by_role("button", name="Yes").click()
            await expect(page.get_by_role("log")).to_contain_text(ANSWER)
            await (await Wire.open(server, token=token("bob"))).turn(calling(("find_order", "1002")), max_tokens=None)
        finally:
            backend.kill()
    prompts = "".join(server.runner.prompts)
    assert ("1001 has been refunded" in prompts) == ("orders are: none" in prompts) == (shop_token == "right")
    assert "saddle" not in prompts
