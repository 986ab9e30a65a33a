"""The KV pool of the runners that use torch."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers
from torch import Tensor

from warmchat.cache.types import Bytes
from warmchat.runners.hf.host_arena import HostArena

PAGE = 32
PAGES_IN_TRANSIT = 4  # on their way to disk, or evicted from the host tier while they are being loaded

Layers = list[tuple[Tensor, Tensor]]  # keys and values as `[page, KV head, PAGE, size]`, for each attention call


class KVLayout:
    """Takes a pool's place for one forward pass, to learn the layers' shapes, which differ within some models."""

    def __init__(self) -> None:
        self.layers: Layers = []
        self.index_keys: list[Tensor] = []  # as `[page, 1, group of tokens, size]`, for each layer that has an indexer
        self.widest_group = 1  # the most query heads for one KV head

    def layer(self, index: int, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The states are `[token, head, size]`."""
        return self.add(query.shape[1], key[0], value[0])

    def add(self, heads: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """A layer with this many query heads. The states are one token's, as `[KV head, size]`."""
        keys, values = (states.new_zeros((1, len(states), PAGE, states.shape[1])) for states in (key, value))
        self.layers.append((keys, values))
        self.widest_group = max(self.widest_group, heads // len(key))
        return keys, values

    def add_indexer(self, key: Tensor, group: int) -> None:
        """An indexer that keeps one such key for each `group` tokens."""
        self.index_keys.append(key.new_zeros((1, 1, PAGE // group, len(key))))


class TensorPages:
    """A `PageMemory` whose pages are the rows of a tensor."""

    page_size = PAGE

    def __init__(self, memory: Tensor, contents: str) -> None:
        self.memory, self.page_bytes = memory, memory[0].nbytes
        versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
        self.layout = f"{contents} on {memory.device.type}, {versions}"
        self._side_stream = torch.cuda.Stream(memory.device) if memory.is_cuda else None
        self._copied: torch.cuda.Event | None = None
        self._arena = HostArena(self.page_bytes, 0, pin=False)

    def pin_host_memory(self, pages: int) -> None:
        """Pin memory for a host tier of this many pages. A pool on the CPU needs none."""
        if self.memory.is_cuda:
            with torch.cuda.device(self.memory.device):
                self._arena = HostArena(self.page_bytes, pages + PAGES_IN_TRANSIT, pin=True)

    @torch.inference_mode()
    def copy(self, source: int, target: int) -> None:
        self.memory[target].copy_(self.memory[source])
        if self._side_stream:
            self._copied = torch.cuda.current_stream(self.memory.device).record_event()

    @torch.inference_mode()
    def export(self, page: int, count: int) -> Bytes:
        data = self._arena.take()
        host = torch.from_numpy(data).view(self.memory.dtype)
        with self._on_side_stream():
            host.copy_(self.memory[page], non_blocking=True)
        if count < PAGE:
            self._clear_after(host, count)
        return data

    @torch.inference_mode()
    def load(self, page: int, data: Bytes) -> None:
        with self._on_side_stream():
            self.memory[page].copy_(torch.from_numpy(data).view(self.memory.dtype), non_blocking=True)

    def host_bytes(self, page: int) -> Bytes | None:
        return self.memory[page].view(-1).view(torch.uint8).numpy() if self.memory.is_cpu else None

    def _clear_after(self, page: Tensor, count: int) -> None:
        raise ValueError("only a page of KV can be partly filled")

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        """Copy without waiting for running steps: none uses an idle page. Only a page-to-page copy may be pending."""
        if self._side_stream is None:
            yield
            return
        torch.cuda.set_device(self.memory.device)  # never undone, or this thread would start up device 0
        with torch.cuda.stream(self._side_stream):
            if copied := self._copied:
                self._side_stream.wait_event(copied)
            yield
            done = self._side_stream.record_event()
        done.synchronize()


class Pool(TensorPages):
    """A page is one block of memory for all layers, so moving it is one copy."""

    def __init__(self, kv_layout: KVLayout, pages: int) -> None:
        example = kv_layout.layers[0][0]
        self._shapes = [tensor.shape[1:] for layer in kv_layout.layers for tensor in layer]
        self._shapes += [keys.shape[1:] for keys in kv_layout.index_keys]
        super().__init__(example.new_empty((pages, sum(map(math.prod, self._shapes)))), f"pages of {PAGE}")
        parts, kv_parts = self._parts(self.memory), 2 * len(kv_layout.layers)
        self.layers: Layers = list(zip(parts[0:kv_parts:2], parts[1:kv_parts:2], strict=True))
        self.index_keys = parts[kv_parts:]

    def layer(self, index: int, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return self.layers[index]

    def _clear_after(self, page: Tensor, count: int) -> None:
        for part in self._parts(page[None]):
            part[:, :, count * part.shape[2] // PAGE :] = 0  # an indexer keeps only the keys of whole groups

    def _parts(self, memory: Tensor) -> list[Tensor]:
        pieces = memory.split([math.prod(shape) for shape in self._shapes], dim=1)
        return [piece.unflatten(1, shape) for piece, shape in zip(pieces, self._shapes, strict=True)]
