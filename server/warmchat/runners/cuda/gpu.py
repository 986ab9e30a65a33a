"""What the kernels' tiles and launches depend on, as the device reports it."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache

import torch
import triton

HOPPER = 90


@dataclass(frozen=True, slots=True)
class Gpu:
    capability: int  # 86 for sm_86
    sm_count: int
    shared_memory: int  # bytes for one block

    @property
    def launch_options(self) -> dict[str, bool]:
        """See `kernels/launch.py`."""
        return {"EARLY_LAUNCH": True, "launch_pdl": True} if self.capability >= HOPPER else {"EARLY_LAUNCH": False}


INTERPRETER = Gpu(capability=80, sm_count=2, shared_memory=163 << 10)  # Triton's, which runs kernels on the CPU


def selected(device: torch.device) -> AbstractContextManager[object]:
    """Make it the calling thread's device. Triton launches on that one, whatever device its tensors are on."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@cache
def describe(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    shared_memory = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count, shared_memory)
