"""Runs a vision tower. Its weights are read when the first image needs them."""

import logging
import threading
import time
from collections.abc import Iterable
from concurrent.futures import CancelledError
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from transformers import PreTrainedModel

from warmchat.heap import release_freed_memory
from warmchat.runners.cpu.sources import TOWER, source_digest
from warmchat.runners.hf.torch_model import device_errors
from warmchat.runners.hf.vision.family import ImageFamily
from warmchat.runners.hf.vision.fused_layers import fused_layers
from warmchat.runners.hf.vision.sources import TowerSource

log = logging.getLogger(__name__)

FLOAT_PRECISIONS = ("float32", "bfloat16", "float16")  # only a runner on a CPU has any other


def tower_dtype(precision: str) -> torch.dtype:
    """For a runner of this precision."""
    if precision in FLOAT_PRECISIONS:
        dtype: torch.dtype = getattr(torch, precision)
        return dtype
    # bfloat16 takes half the time on a CPU that has instructions for it, and far longer on any other.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def is_fused(source: TowerSource, precision: str) -> bool:
    """Whether its layers run on the fused kernels, in `int8`. The rest of it always runs on floats."""
    return precision not in FLOAT_PRECISIONS and bool(source.layers)


class Vision:
    """Only one thread may call `embed`."""

    def __init__(self, family: ImageFamily, source: TowerSource, device: str, precision: str) -> None:
        """`device` and `precision` are the runner's."""
        self.family, self._source, self._device, self._dtype = family, source, device, tower_dtype(precision)
        self._is_fused, self._closed = is_fused(source, precision), threading.Event()
        self.size = source.size(self._dtype, is_fused=self._is_fused, most_tokens=family.most_tokens)
        self._versions = _versions(source.paths)

    @cached_property
    def identity(self) -> str:
        """With the checkpoint's fingerprint and an image, all that decides its embeddings."""
        family = self.family
        precision = f"{self._dtype} and int8 {source_digest(TOWER)}" if self._is_fused else self._dtype
        return f"{precision} {family.processor.to_json_string()} {family.most_tokens} {self._source.fingerprint()}"

    def embed(self, tile: Any) -> NDArray[np.float32]:
        """For one of the tiles that `ImageFamily.cut` gives."""
        with device_errors(self._device), torch.inference_mode():
            like = torch.empty(0, device=self._device, dtype=self._dtype)
            rows: NDArray[np.float32] = self.family.embed(self._tower, tile, like).float().cpu().numpy()
        release_freed_memory()
        if not np.isfinite(rows).all():  # they would leave NaN in pages that other sessions get next
            raise FloatingPointError(f"the vision tower's output is not finite in {self._dtype}")
        return rows

    def close(self) -> None:
        """An image that is being encoded stops at the tower's next layer, so that it does not delay an exit."""
        self._closed.set()

    @cached_property
    def _tower(self) -> nn.ModuleDict:
        started, source, tower, closed = time.monotonic(), self._source, self._source.modules, self._closed

        def stop_if_closed(*_: object) -> None:
            if closed.is_set():
                raise CancelledError

        def read(name: str) -> torch.Tensor:
            stop_if_closed()
            return source.read(name)

        floats = [name for name in source.shapes if not (self._is_fused and source.is_in_layers(name))]
        weights = {name: read(name).to(self._device, self._dtype).contiguous() for name in floats}
        fused = fused_layers(source, read) if self._is_fused else None
        if _versions(source.paths) != self._versions:  # the rest of the model was read from the earlier files
            raise OSError("the vision tower's files have changed since the model was loaded: load it again")
        if fused:
            tower.set_submodule(str(self.family.layers_name), fused)
        _compute_buffers(tower, self._device)
        tower.load_state_dict(weights, assign=True)
        for layers in tower.modules():
            for layer in layers if isinstance(layers, nn.ModuleList) else ():
                layer.register_forward_pre_hook(stop_if_closed)
        log.info("Loaded the vision tower in %.1f s", time.monotonic() - started)
        return tower


def _versions(paths: Iterable[Path]) -> dict[Path, tuple[int, int]]:
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in paths}


def _compute_buffers(tower: Any, device: str) -> None:
    """Fill the buffers that no file holds, such as RoPE's frequencies, as `from_pretrained` does."""
    for model in tower.values():
        for module in model.modules() if isinstance(model, PreTrainedModel) else ():
            if module._non_persistent_buffers_set:
                model._init_weights(module.to_empty(device=device, recurse=False))
