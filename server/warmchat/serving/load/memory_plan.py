"""What a model and its draft model take in memory, and the room that they have. It needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from warmchat.models.memory import free_host_memory, free_memory
from warmchat.runners.interface import Runner
from warmchat.serving.load.kv_memory import size_kv
from warmchat.serving.pool.budget import Share
from warmchat.settings import Settings

if TYPE_CHECKING:
    from warmchat.runners.choice import RunnerChoice


@dataclass(frozen=True)
class Room:
    """The memory that a load may take: the budget that all models share, or else what is free on the device."""

    device: str
    size: int
    is_budget: bool
    on_host: int  # free host memory
    is_enforced: bool  # false with --no-memory-check


@dataclass(frozen=True)
class ModelMemory:
    name: str
    weights: int  # with headroom for activations
    kv: int = 0  # with recurrent states; see `with_kv`
    choice: "RunnerChoice | None" = None  # None for an embedding model, or a GGUF of which only the size is known
    conversion: int = 0  # host memory that the weights pass through on their way to a GPU


@dataclass(frozen=True)
class MemoryPlan:
    room: Room
    model: ModelMemory
    draft: ModelMemory | None = None
    head: int = 0  # the weights of a draft head
    tower: int = 0  # a vision tower, which is loaded when the first image comes

    @property
    def parts(self) -> list[ModelMemory]:
        return [self.model, self.draft] if self.draft else [self.model]

    @property
    def choices(self) -> list["RunnerChoice"]:
        return [part.choice for part in self.parts if part.choice]

    @property
    def weights(self) -> int:
        return self.head + self.tower + sum(part.weights for part in self.parts)

    @property
    def total(self) -> int:
        return self.weights + sum(part.kv for part in self.parts)

    @property
    def fits(self) -> bool:
        return self.total <= self.room.size


def room_on(device: str, settings: Settings, share: Share | None = None) -> Room:
    """With no `share`, the load may have whatever is free now."""
    free = free_memory(device)
    budget = share.total(free) if share else 0
    return Room(device, budget or free, bool(budget), free_host_memory(), not settings.no_memory_check)


def with_kv_sizes(plan: MemoryPlan, runners: Sequence[Runner], context: int, requested: int | None) -> MemoryPlan:
    """Complete the plan once its runners have loaded, as only a runner knows what a token's KV and a state take."""
    budget = plan.room.size if plan.room.is_budget else None
    # The fused runner maps its weights, and the system counts a file's pages as free.
    mapped = sum(part.weights for part, runner in zip(plan.parts, runners, strict=True) if runner.name == "fused")
    sizes = size_kv(runners, context, requested, budget, plan.weights, unloaded=plan.tower + mapped)
    model, *drafts = (replace(part, kv=size) for part, size in zip(plan.parts, sizes, strict=True))
    return replace(plan, model=model, draft=next(iter(drafts), None))


def reserve(plan: MemoryPlan, share: Share | None) -> None:
    """Take the plan's memory from the budget, if there is one. It blocks until other models have made room."""
    if share and plan.room.is_budget:
        share.reserve(min(plan.total, plan.room.size))
        if plan.room.device.startswith("cuda"):
            import torch

            torch.cuda.empty_cache()  # torch still holds the memory of the models that were unloaded
