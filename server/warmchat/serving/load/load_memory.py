"""Checks that a model fits before it loads, and takes its part of the models' budget."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from warmchat.errors import StartupError
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.memory import free_memory
from warmchat.models.memory_check import LoadPlan, check_fit, needed_bytes
from warmchat.runners.interface import Runner
from warmchat.runners.selection import plan_load, resolve_device
from warmchat.serving.load.kv_memory import CPU_KV_MEMORY, full_context_bytes
from warmchat.serving.pool.budget import Share
from warmchat.settings import Settings
from warmchat.sizes import format_size

KV_SHARE = 0.25  # of the budget, that one model's KV gets unless a full context needs more


class LoadMemory:
    """With no `share` the model is the server's only one, and may have whatever is free."""

    def __init__(self, settings: Settings, share: Share | None) -> None:
        self._settings, self._share = settings, share
        self.device = resolve_device(settings.device)
        self.budget = share.total(free_memory(self.device)) if share else None

    def check(self, checkpoints: Sequence[Checkpoint]) -> None:
        """Raise unless a model, and its draft model if that follows it, can fit. It needs only their configs."""
        if self._settings.no_memory_check:
            return
        plans = self._plans(checkpoints)
        if self.budget:
            self.check_size(checkpoints[0].name, needed_bytes(plans) + (self._settings.kv_memory or 0))
        else:
            check_fit(plans, self.device)

    def check_size(self, name: str, size: int) -> None:
        if self._settings.no_memory_check:
            return
        if self.budget and size > self.budget:
            raise StartupError(
                f"{name} can never fit: it needs {format_size(size)}, and all models together have "
                f"{format_size(self.budget)} (--model-memory)"
            )
        if not self.budget and size > (free := free_memory(self.device)):
            raise StartupError(
                f"{name} does not fit in memory: its weights are {format_size(size)}, and {format_size(free)} is free; "
                "choose a smaller quantisation or model (--no-memory-check tries anyway)"
            )

    def reserve_weights(self, checkpoints: Sequence[Checkpoint]) -> None:
        if self._share:
            self.check(checkpoints)
            self.reserve(needed_bytes(self._plans(checkpoints)))

    def reserve_kv(self, checkpoints: Sequence[Checkpoint], runners: Sequence[Runner], context: int) -> int | None:
        """Returns the size for the KV cache. It depends on no other model, so each load gets the same context."""
        if not self.budget:
            return self._settings.kv_memory
        plans = [
            replace(plan, precision=runner.precision) if plan.is_fused and runner.name != "fused" else plan
            for plan, runner in zip(self._plans(checkpoints), runners, strict=True)
        ]
        weights, full_context = needed_bytes(plans), full_context_bytes(runners, context)
        left = self.budget - weights if weights < self.budget else self.budget  # the latter under --no-memory-check
        size = self._settings.kv_memory or min(max(full_context, int(KV_SHARE * self.budget)), left // 2)
        if not self._settings.kv_memory and not self.device.startswith("cuda"):
            size = min(size, max(CPU_KV_MEMORY, full_context))
        self.reserve(weights + size)
        return size

    def reserve(self, size: int) -> None:
        if self._share and self.budget:
            self._share.reserve(min(size, self.budget))
            if self.device.startswith("cuda"):
                torch.cuda.empty_cache()  # of the models that were unloaded

    def _plans(self, checkpoints: Sequence[Checkpoint]) -> list[LoadPlan]:
        settings = self._settings
        return [plan_load(each, self.device, settings.precision, settings.without, self.budget) for each in checkpoints]
