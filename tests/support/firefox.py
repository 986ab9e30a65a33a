"""The machine's Firefox, driven through Mozilla's Marionette, as Playwright needs a build of its own."""

import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager

from marionette_driver import Wait
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette

from tests.support.needs import missing
from tests.support.servers import PATIENCE

PREFERENCES = {"marionette.port": 0, "network.dns.disabled": True}  # with no DNS it reaches only loopback


class Firefox:
    def __init__(self, marionette):
        self.marionette = marionette
        marionette.timeout.implicit = PATIENCE / 2

    def find(self, selector):
        return self.marionette.find_element("css selector", selector)

    def submit(self, selector, text):
        self.find(selector).send_keys(text)
        self.find(selector).send_keys(Keys.ENTER)  # apart, as the page cannot draw between the keys of one call

    def expect(self, selector, accepts):
        """Wait until the texts of the matching elements pass a test."""
        script = "return [...document.querySelectorAll(arguments[0])].map((each) => each.value ?? each.textContent)"
        deadline = time.monotonic() + PATIENCE / 2
        while not accepts(texts := self.marionette.execute_script(script, [selector])):
            assert time.monotonic() < deadline, (selector, texts, self.find("body").text)
            time.sleep(0.05)


@contextmanager
def running_firefox(profile):
    if not (program := shutil.which(os.environ.get("FIREFOX", "firefox-esr"))):
        missing("firefox-esr is not installed; FIREFOX may name it")
    lines = [f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in PREFERENCES.items()]
    (profile / "user.js").write_text("".join(lines))
    command = [program, "--headless", "--marionette", "--no-remote", "--profile", profile]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | {"HOME": str(profile)}, **quiet) as process:
        try:
            port_file = profile / "MarionetteActivePort"
            port = Wait(None, timeout=PATIENCE).until(lambda _: port_file.exists() and port_file.read_text())
            marionette = Marionette("127.0.0.1", int(port))
            marionette.start_session({"strictFileInteractability": False})  # the page hides its file input
            try:
                yield Firefox(marionette)
            finally:
                marionette.delete_session()
        finally:
            process.terminate()
