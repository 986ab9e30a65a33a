"""The chat page's main flow in Firefox."""

import asyncio

from marionette_driver.keys import Keys

from tests.support.browser import http_address, launch_options
from tests.support.firefox import running_firefox
from tests.support.pdf import pdf_in_chinese

BOX, REPLIES = "[aria-label=Message]", ".assistant .markdown"


def chat(firefox, address, pdf):
    firefox.marionette.navigate(address)
    firefox.expect(".state", lambda texts: texts == ["Connected"])
    firefox.submit(BOX, "say **Bold** and $x^2$")
    firefox.expect("strong, .katex-html", lambda texts: texts == ["Bold", "x2"])

    firefox.find(".composer input").send_keys(str(pdf))
    firefox.expect(".document pre", lambda texts: texts == ["你好"])
    firefox.submit(BOX, "babble")
    firefox.expect(REPLIES, lambda texts: len(texts) == 2 and texts[1])
    firefox.find(BOX).send_keys(Keys.ESCAPE)
    firefox.expect(".assistant .remark", lambda texts: texts == ["Stopped."])

    firefox.find("[aria-label=Edit]").send_keys(Keys.ENTER)
    firefox.submit("[aria-label='Edited message']", " again")
    firefox.expect(REPLIES, lambda texts: len(texts) == 1 and texts[0].endswith("again"))
    firefox.find("[aria-label='Previous version']").click()
    firefox.find(BOX).send_keys("a draft")
    firefox.marionette.refresh()
    firefox.expect(REPLIES, lambda texts: len(texts) == 2)
    firefox.expect(f"nav li a, {BOX}", lambda texts: texts == ["say **Bold** and $x^2$", "a draft"])


async def test_a_chat_streams_takes_a_pdf_stops_branches_and_outlives_a_reload(start_server, tmp_path_factory):
    launch_options()
    server, profile = await start_server(delay=0.005), tmp_path_factory.mktemp("firefox")
    (pdf := profile / "note.pdf").write_bytes(pdf_in_chinese("你好"))

    def run():
        with running_firefox(profile) as firefox:
            chat(firefox, http_address(server), pdf)

    await asyncio.to_thread(run)
