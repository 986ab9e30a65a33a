"""Compiles the step in a process of its own, so that a first start can pack weights meanwhile.

Numba holds the GIL while it compiles, so a thread would not do. The machine code comes back through Numba's cache.
"""

import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from warmchat.runners.cpu.compiled_model import CompiledModel
from warmchat.runners.cpu.kernels.jit import SOURCE_DIGEST
from warmchat.runners.cpu.kernels.step import run_step
from warmchat.runners.cpu.kernels.thread_pool import ThreadPool
from warmchat.runners.cpu.packed_model import PackedModel, open_packed


def is_step_compiled() -> bool:
    cache = Path(run_step.stats.cache_path)  # type: ignore[attr-defined]
    return any(cache.glob(f"*.run_step_{SOURCE_DIGEST}-*.py{sys.version_info.major}{sys.version_info.minor}.nbi"))


@contextmanager
def compiling_step(example: PackedModel) -> Iterator[None]:
    """Leaving waits for it. If it fails, the first runner compiles the step itself, and reports why it cannot."""
    command, silent = [sys.executable, "-P", "-m", __name__], subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=silent, stderr=silent, bufsize=0) as process:
        assert process.stdin
        try:
            with suppress(OSError), process.stdin:
                pickle.dump((example.folder, example.spec), process.stdin)
            yield
        except BaseException:
            process.kill()
            raise


if __name__ == "__main__":
    folder, spec = pickle.load(sys.stdin.buffer)
    CompiledModel(open_packed(folder, spec, []), ThreadPool(1))
