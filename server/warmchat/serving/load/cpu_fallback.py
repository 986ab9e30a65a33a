"""Under `--device auto`, a model that does not fit the GPU runs on the CPU."""

import gc
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch

from warmchat.errors import DoesNotFit, StartupError
from warmchat.serving.pool.budget import Share
from warmchat.settings import Settings

log = logging.getLogger(__name__)

Result = TypeVar("Result")


def may_leave_gpu(settings: Settings, device: str) -> bool:
    """A model that exceeds `--model-memory` is refused on any device, as the user has set that limit."""
    return settings.device == "auto" and device.startswith("cuda") and not settings.model_memory


def on_gpu_or_cpu(
    attempt: Callable[[Settings, Share | None], Result], settings: Settings, share: Share | None = None
) -> tuple[Result, str | None]:
    """Call `attempt`, and again for the CPU if the GPU is too small. In that case, also returns why."""
    try:
        return attempt(settings, share), None
    except DoesNotFit as error:
        if not may_leave_gpu(settings, error.device):
            raise
        reason = error.cause
    gc.collect()  # the weights that had reached the GPU
    torch.cuda.empty_cache()
    log.warning("Running on the CPU, which is slower, as %s", reason)
    if share:  # the budget is the GPU's memory, of which this model takes none
        share.reserve(0)
        share = replace(share, total=lambda _: 0)
    try:
        return attempt(settings.model_copy(update={"device": "cpu"}), share), reason
    except DoesNotFit as error:
        raise StartupError(f"{reason}. On the CPU, {error}") from None
