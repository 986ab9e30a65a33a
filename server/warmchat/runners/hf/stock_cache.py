"""One sequence's state on the stock runner."""

import copy
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from warmchat.runners.hf.internals import other_layer_kinds


class StockCache:
    """One sequence's transformers cache, which can go back to an earlier length."""

    def __init__(self, config: Any) -> None:
        self.cache: Any = DynamicCache(config=config)
        self.length = 0
        if not other_layer_kinds(config):
            # A sliding layer drops old KV, and so cannot rewind. A full one can, and the mask applies the window.
            self.cache.layers = [DynamicLayer() if _only_slides(layer) else layer for layer in self.cache.layers]
        self._saved_states: list[tuple[int, dict[int, Any]]] = []

    @property
    def croppable(self) -> bool:
        return not self._stateful_layers()

    def save_state(self) -> None:
        """Save a copy of the layers that cannot be cropped. The last two copies are kept."""
        self._saved_states = [*self._saved_states[-1:], (self.length, copy.deepcopy(self._stateful_layers()))]

    def without_saved_states(self) -> "StockCache":
        twin = copy.copy(self)
        twin._saved_states = []
        return twin

    def rewind(self, length: int) -> int:
        """Go back to `length` tokens, or to the last saved state before that. Returns the length that is left."""
        if length >= self.length:
            return self.length
        saved: dict[int, Any] = {}
        if not self.croppable:
            self._saved_states = [state for state in self._saved_states if state[0] <= length]
            if not self._saved_states:
                return 0
            length, saved = self._saved_states[-1]
        for index, layer in enumerate(self.cache.layers):
            if index in saved:
                self.cache.layers[index] = copy.deepcopy(saved[index])
            else:
                layer.crop(length - self.length)
        self.length = length
        return length

    def copy(self, length: int) -> "StockCache":
        """A cache of at most the first `length` tokens, which can be extended without changing this one."""
        twin = copy.deepcopy(self)
        twin.rewind(length)
        return twin

    def size(self) -> int:
        """Bytes held."""
        marked = [layer for _, layers in self._saved_states for layer in layers.values()]
        return tensor_bytes([vars(layer) for layer in (*self.cache.layers, *marked)])

    def _stateful_layers(self) -> dict[int, Any]:
        return {index: layer for index, layer in enumerate(self.cache.layers) if type(layer) is not DynamicLayer}


def _only_slides(layer: object) -> bool:
    return type(layer).__name__ == "DynamicSlidingWindowLayer"


def tensor_bytes(value: object) -> int:
    if isinstance(value, torch.Tensor):
        return value.nbytes
    if isinstance(value, dict):
        value = list(value.values())
    return sum(map(tensor_bytes, value)) if isinstance(value, list | tuple) else 0
