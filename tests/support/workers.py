"""A pytest plugin that keeps several workers from wasting a few cores. It must load before torch does."""

import atexit
import gc
import itertools
import os

import pytest

# A thread that spins while it waits takes the core that the thread it waits for needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# The server's own threshold. At Python's default, the garbage collector takes a third of the time of an import.
gc.set_threshold(50_000)


def pytest_configure(config):
    config.addinivalue_line("markers", "long: starts early, as it takes many seconds")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Each worker is dealt an equal run of tests. Long ones lead those runs, so that none is left till last."""
    workers = getattr(config, "workerinput", {}).get("workercount", 1)
    long = [item for item in items if item.get_closest_marker("long")]
    leads = [[] for _ in range(workers)]
    for _, same_file in itertools.groupby(long, lambda item: item.path):  # which may share a fixture
        min(leads, key=len).extend(same_file)
    rest, dealt = [item for item in items if item not in long], []
    for worker, lead in enumerate(leads):
        dealt += lead
        room = max(0, len(items) * (worker + 1) // workers - len(dealt))
        dealt, rest = dealt + rest[:room], rest[room:]
    items[:] = dealt + rest


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or each full collection would walk the libraries' million objects
    atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked
