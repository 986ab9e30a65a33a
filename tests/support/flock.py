"""Several parrots behind one server. Run as a module, it is such a server in a process of its own."""

import sys
import threading
import time
import weakref
from collections import Counter

from tests.support.parrot import Parrot
from warmchat.app import build_app
from warmchat.errors import StartupError
from warmchat.serve import serve
from warmchat.settings import Settings

SIZE = 1 << 20  # of each, in the budget
FLAGS = {"model": "birds/a", "allow_model": ["birds/*", "birds/b"]}


class NamedParrot(Parrot):
    """To `who` it replies with its name."""

    def __init__(self, name, delay):
        super().__init__(delay)
        self.fingerprint = self.bird = name

    def reply_to(self, request):
        return self.bird if request == "who" else super().reply_to(request)


class Flock:
    """Loads a new parrot for any name. One that is in `gates` downloads until its gate opens.

    `birds/broken` fails before it takes memory, and `birds/fragile` afterwards. `birds/large` takes the room of three.
    """

    def __init__(self, delay=0.0):
        self.delay, self.loads, self.gates, self.abandoned = delay, Counter(), {}, []
        self.parrots = weakref.WeakValueDictionary()  # the latest of each name, until it is freed

    def hold_back(self, name):
        self.gates[name] = threading.Event()
        return self.gates[name]

    def load(self, settings, progress, share):
        name = settings.model
        self.loads[name] += 1
        try:
            while name in self.gates and not self.gates[name].is_set():
                progress("Downloading", 1, 4)
                time.sleep(0.005)
        except StartupError:
            self.abandoned.append(name)
            raise
        if name == "birds/broken":
            raise StartupError("its weights are damaged")
        share.total(100 * SIZE)
        share.reserve(3 * SIZE if name == "birds/large" else SIZE)
        if name == "birds/fragile":
            raise StartupError("its weights are damaged")
        parrot = self.parrots[name] = NamedParrot(name, self.delay)
        parrot.takes_images = name == "birds/seeing"
        return parrot.load(settings, progress)


if __name__ == "__main__":
    flags = dict(zip((flag[2:].replace("-", "_") for flag in sys.argv[2::2]), sys.argv[3::2], strict=True))
    given = Settings(kv_memory="16MB", disk_cache=0, model="birds/a", allow_model=["birds/*"], **flags)
    serve(build_app(given, Flock(delay=0.002).load), given)
