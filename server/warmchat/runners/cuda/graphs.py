"""Records a step's launches once, so that running it again is one launch."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

Work = Callable[[], object]


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """Pause garbage collection. It might destroy an old graph, which would spoil a capture that is under way."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _no_waiting() -> Iterator[None]:
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Graphs:
    """All its graphs share one memory pool, so they run one at a time and leave their results outside it."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._memory = torch.cuda.graph_pool_handle() if self._stream else None

    def capture(self, work: Work) -> Work:
        """`work` may be run here, and must read and write only tensors that stay where they are."""
        if not (stream := self._stream):
            return work
        graph, caller = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        stream.wait_stream(caller)
        with torch.cuda.stream(stream):
            work()  # compiles the kernels
            with _no_waiting():  # a capture that fails can leave CUDA unusable, so find out first whether it would
                work()
            stream.synchronize()
            # `torch.cuda.graph` would empty the allocator's cache, and so free the memory that warming up reserved.
            with no_garbage_collection():
                graph.capture_begin(self._memory, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
        return graph.replay
