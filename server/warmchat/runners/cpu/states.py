"""The fused runner's pool of recurrent states."""

from collections.abc import Sequence

import numpy as np

from warmchat.cache.interface import Bytes
from warmchat.runners.cpu.kernels.layout import NO_STATE, Floats
from warmchat.runners.cpu.kernels.target import PAGE
from warmchat.runners.interface import Segment


class FusedStates:
    """A `PageMemory` whose pages are slots of state."""

    page_size = PAGE

    def __init__(self, pool: Floats, kv_layout: str) -> None:
        self._pool, self.layout, self.page_bytes = pool, f"states of {kv_layout}", pool[0].nbytes

    def copy(self, source: int, target: int) -> None:
        self._pool[target] = self._pool[source]

    def export(self, page: int, count: int) -> Bytes:
        data: Bytes = self._pool[page].copy().view(np.uint8)
        return data

    def load(self, page: int, data: Bytes) -> None:
        self._pool[page] = data.view(np.float32)


def state_slots(batch: Sequence[Segment], slots: int) -> tuple[list[int], list[int]]:
    """`Batch.state_sources` and `Batch.state_targets`."""
    sources, targets = [], []
    for segment in batch:
        plan = segment.states
        if plan is None or not all(0 <= slot < slots for slot in (plan.source, *plan.targets.values())):
            raise ValueError(f"a model with recurrent layers needs a plan for its {slots} slots of state, got {plan}")
        sources.append(plan.source if segment.start else NO_STATE)
        targets += [plan.targets.get(position + 1, NO_STATE) for position in range(segment.start, segment.end)]
    return sources, targets
