"""The stock runner for a model with recurrent layers, on pages and saved states.

Each forward pass gets a transformers cache that is built from the pools, and what it adds is written back to them.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, LinearAttentionAndFullAttentionLayer, LinearAttentionLayer

from warmchat.cache.hybrid import HybridCache, split_memory
from warmchat.cache.interface import Cache
from warmchat.errors import Unsuitable
from warmchat.runners.hf.pool import PAGE, KVLayout, Pool, TensorPages
from warmchat.runners.hf.stock import StockRunner, part_of
from warmchat.runners.hf.stock_cache import StockCache, tensor_bytes
from warmchat.runners.interface import Segment

KNOWN_LAYERS = (DynamicLayer, LinearAttentionLayer, LinearAttentionAndFullAttentionLayer)


def _states(cache: StockCache) -> list[Tensor]:
    recurrent = [layer for layer in cache.cache.layers if isinstance(layer, LinearAttentionLayer)]
    states = [state for layer in recurrent for state in (*layer.conv_states.values(), *layer.recurrent_states.values())]
    return [state for state in states if state is not None]


def _attending(cache: StockCache) -> list[Any]:
    return [layer for layer in cache.cache.layers if getattr(layer, "keys", None) is not None]


class HybridStockRunner(StockRunner):
    _kv: Pool
    _slot_memory: TensorPages

    def __init__(self, model: Any, device: str, precision: str, *, token_by_token: bool = False) -> None:
        """Raises `Unsuitable` unless the model has recurrent layers, and its cache holds nothing unknown."""
        self._example: StockCache | None = None
        super().__init__(model, device, precision, token_by_token=token_by_token)
        example = self._slots.pop(0)
        unknown = [vars(layer) for layer in example.cache.layers if type(layer) not in KNOWN_LAYERS]
        if not _states(example) or tensor_bytes(unknown):
            raise Unsuitable("its cache is not made of plain KV and recurrent states")
        self._example, self._kv_layout = example.without_saved_states(), KVLayout()
        # A model with no attention gets pages of one value for each token, as its saved states are keyed by them.
        one_value = torch.zeros(1, 1, 1, 1, device=device)
        for keys, values in [(each.keys, each.values) for each in _attending(example)] or [(one_value, one_value)]:
            self._kv_layout.layer(0, *(states[0].transpose(0, 1) for states in (keys, keys, values)))
        self._state_sizes = [state.numel() for state in _states(example)]
        self.token_bytes, self.state_bytes = Pool(self._kv_layout, 1).page_bytes // PAGE, 4 * sum(self._state_sizes)

    def open_cache(self, memory: int) -> Cache:
        pages, slots = split_memory(memory, self.token_bytes * PAGE, self.state_bytes)
        self._kv = Pool(self._kv_layout, max(1, pages))
        states = torch.empty(slots, sum(self._state_sizes), dtype=torch.float32, device=self.device)
        self._slot_memory = TensorPages(states, "states")
        cache = HybridCache(pages, self._kv, slots, self._slot_memory)
        # Saving the state after each draft token would take a forward pass for each.
        cache.capabilities = cache.capabilities._replace(can_rewind=False)
        return cache

    def _run(self, segment: Segment) -> list[Tensor]:
        if self._example is None:  # the base class is measuring its cache
            return super()._run(segment)
        assert segment.states
        pages = torch.tensor(segment.pages[: -(-segment.end // PAGE)], device=self.device)
        cache = self._resume(segment, pages) if segment.start else StockCache(self._model.config)
        count, first, rows = len(segment.tokens), 0, []
        for end in range(1, count + 1):
            target = segment.states.targets.get(segment.start + end)
            if self._token_by_token or end == count or target is not None:
                rows.append(self._forward(cache, part_of(segment, first, end)))
                first = end
            if target is not None:
                for state, stored in zip(_states(cache), self._slot(target), strict=True):
                    stored.copy_(state.flatten())
        positions = torch.arange(segment.start, segment.end, device=self.device)
        for layer, pool in zip(_attending(cache), self._kv.layers, strict=False):
            for states, stored in zip((layer.keys, layer.values), pool, strict=True):
                stored[pages[positions // PAGE], :, positions % PAGE] = states[0, :, segment.start :].transpose(0, 1)
        return rows

    def _resume(self, segment: Segment, pages: Tensor) -> StockCache:
        assert segment.states and self._example
        cache = copy.deepcopy(self._example)
        cache.length = length = segment.start
        for state, stored in zip(_states(cache), self._slot(segment.states.source), strict=True):
            state.copy_(stored.view(state.shape))
        for layer in cache.cache.layers:
            if isinstance(layer, LinearAttentionLayer):
                layer.cumulative_length_linear.fill_(length)
        for layer, pool in zip(_attending(cache), self._kv.layers, strict=False):
            layer.keys, layer.values = (each[pages].transpose(0, 1).flatten(1, 2)[None, :, :length] for each in pool)
        return cache

    def _slot(self, slot: int) -> list[Tensor]:
        return list(self._slot_memory.memory[slot].split(self._state_sizes))
