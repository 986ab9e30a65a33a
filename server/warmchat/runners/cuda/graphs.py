"""Records a step's launches once, so that running it again is one launch."""

from collections.abc import Callable

import torch

Work = Callable[[], object]


class Graphs:
    """All its graphs share one memory pool, so they run one at a time and leave their results outside it."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._memory = torch.cuda.graph_pool_handle() if self._stream else None

    def capture(self, work: Work) -> Work:
        """`work` may be run here, and must read and write only tensors that stay where they are."""
        if not (stream := self._stream):
            return work
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()  # compiles the kernels
            # A capture that fails can leave CUDA unusable, so first find out whether the model waits for the device.
            torch.cuda.set_sync_debug_mode("error")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode("default")
            with torch.cuda.graph(graph, self._memory, stream, capture_error_mode="thread_local"):
                work()
        return graph.replay
