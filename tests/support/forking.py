"""Starts Python modules as forks of a process that has already imported torch, which saves seconds each time."""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

PRELOADED = ["warmchat.app", "warmchat.serving.load.loading", "warmchat.serve"]

_asking = threading.Lock()


@functools.cache
def _parent():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    parent = subprocess.Popen([sys.executable, "-m", __name__], cwd=Path(__file__).parents[2], text=True, **pipes)
    atexit.register(lambda: (parent.kill(), parent.wait()))
    return parent


def _ask(**request):
    with _asking:
        print(json.dumps(request), file=_parent().stdin, flush=True)
        return json.loads(_parent().stdout.readline())


class Fork:
    """`python -m module arguments`, with its output added to `log`. It is handled like a `subprocess.Popen`."""

    def __init__(self, module, arguments, log, environment):
        self.pid = _ask(module=module, arguments=arguments, log=str(log.absolute()), environment=environment)
        self.returncode = None

    def poll(self):
        if self.returncode is None:
            self.returncode = _ask(poll=self.pid)
        return self.returncode

    def wait(self, timeout=None):
        began = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(0.005)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:  # until then it has not been reaped, so the id is still its own
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _become(module, arguments, log, environment):
    with Path(os.devnull).open() as nothing, Path(log).open("ab") as output:
        for number, file in enumerate((nothing, output, output)):
            os.dup2(file.fileno(), number)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _answer():
    gc.disable()  # an import leaves little garbage, and searching for it is slow
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # or each fork's first collection would copy every page
    gc.enable()
    for request in map(json.loads, sys.stdin):
        if "poll" in request:
            ended, status = os.waitpid(request["poll"], os.WNOHANG)
            print(json.dumps(os.waitstatus_to_exitcode(status) if ended else None), flush=True)
        elif child := os.fork():
            print(child, flush=True)
        else:
            _become(**request)
            return


if __name__ == "__main__":
    _answer()
