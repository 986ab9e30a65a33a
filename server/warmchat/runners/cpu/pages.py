"""The fused runner's KV pages: where each layer lies in one, and copies of them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmchat.cache.types import Bytes
from warmchat.models.spec.attention_parts import IndexerSpec
from warmchat.models.spec.model import AttentionSpec, ModelSpec
from warmchat.runners.cpu.kernels.jit import SOURCE_DIGEST
from warmchat.runners.cpu.kernels.kv_codes import KEYS
from warmchat.runners.cpu.kernels.layout import Halves
from warmchat.runners.cpu.kernels.target import PAGE, PANEL
from warmchat.runners.cpu.sources import KV, source_digest

KV_DIGEST = source_digest(KV)


class LayerKv(NamedTuple):
    """A layer's part of a page: each KV head's scales, keys and values, and after those any indexer's float16 keys.

    Keys and values are integer codes, with a bfloat16 scale for each token. Attention multiplies pairs of codes, and
    reads both its matrices in order if keys lie as [PAGE / PANEL, element / 2, PANEL, 2], and values as
    [element / PANEL, PAGE / 2, PANEL, 2]. Both lie by token instead, as [element / PANEL, PAGE, PANEL], if single
    groups of them are read, or if the keys also serve as the values, as latent attention's do. The values' scale then
    covers the latent, and the keys' scale covers the rotated part. Offsets count 16-bit words.
    """

    heads: int = 0
    size: int = 0  # of a key or a value, in whole panels
    is_latent: bool = False
    indexer: IndexerSpec | None = None
    is_int8: bool = False  # or else the codes are int16

    @classmethod
    def of(cls, spec: ModelSpec, attention: AttentionSpec, is_int8: bool = False) -> "LayerKv":
        heads, size = spec.kv_shape(attention)
        return cls(heads, size + -size % PANEL, attention.latent is not None, attention.indexer, is_int8)

    @property
    def keys_by_token(self) -> bool:
        return self.is_latent or self.indexer is not None

    @property
    def keys_length(self) -> int:
        return PAGE * self.size // (2 if self.is_int8 else 1)

    @property
    def values_start(self) -> int:
        """From the start of the keys."""
        return 0 if self.is_latent else self.keys_length

    @property
    def head_stride(self) -> int:
        return KEYS + self.values_start + self.keys_length

    @property
    def index_start(self) -> int:
        return self.heads * self.head_stride

    @property
    def length(self) -> int:
        index = PAGE // self.indexer.group * self.indexer.size if self.indexer else 0
        return self.index_start + index + -index % PAGE

    def by_token(self, layer: Halves) -> Iterator[NDArray[Any]]:
        """Views of its scales, keys and values, whose first two axes count the tokens; see `_token`."""
        heads = layer[: self.index_start].reshape(self.heads, -1)
        yield heads[:, :KEYS].reshape(self.heads, -1, 1, PAGE).transpose(2, 3, 0, 1)
        codes = heads[:, KEYS:].view(np.uint8 if self.is_int8 else np.uint16)
        if self.keys_by_token:
            yield codes.reshape(self.heads, -1, 1, PAGE, PANEL).transpose(2, 3, 0, 1, 4)
            return
        keys, values = codes[:, : PAGE * self.size], codes[:, PAGE * self.size :]
        yield keys.reshape(self.heads, PAGE // PANEL, -1, PANEL, 2).transpose(1, 3, 0, 2, 4)
        yield values.reshape(self.heads, -1, PAGE // 2, PANEL, 2).transpose(2, 4, 0, 1, 3)


def _token(view: NDArray[Any], place: int) -> tuple[int, int]:
    """The index of the token at this place of a page, in one of `LayerKv.by_token`'s views."""
    return divmod(place, int(view.shape[1]))


def kv_starts(*specs: ModelSpec, is_int8: bool = False) -> list[int]:
    """Where each layer's values begin in a page, and then where the last one's end. A head's follow its model's."""
    return [0, *itertools.accumulate(layer.length for layer in _layers(specs, is_int8))]


def _layers(specs: Sequence[ModelSpec], is_int8: bool) -> list[LayerKv]:
    mixers = ((spec, layer.mixer) for spec in specs for layer in spec.layers)
    return [
        LayerKv.of(spec, each, is_int8) if isinstance(each, AttentionSpec) and each.kv_from is None else LayerKv()
        for spec, each in mixers
    ]


def for_int8_pages(operations: NDArray[np.void], spec: ModelSpec) -> NDArray[np.void]:
    """A table is packed for int16 codes, so that one copy of the weights serves both. This is its twin for int8."""
    places = {0: 0}
    wide, narrow = (zip(kv_starts(spec, is_int8=each), _layers([spec], each), strict=False) for each in (False, True))
    for (start, layer), (new_start, new_layer) in zip(wide, narrow, strict=True):
        places |= {start: new_start, start + layer.index_start: new_start + new_layer.index_start}
    result, has_kv = operations.copy(), operations["head_stride"] > 0
    result["kv_start"] = [places[start] for start in operations["kv_start"]]
    result["head_stride"][has_kv] = KEYS + (operations["head_stride"][has_kv] - KEYS) // 2
    result["values_start"], result["is_int8"] = operations["values_start"] // 2, has_kv
    return result


class FusedPages:
    page_size = PAGE

    def __init__(self, pool: Halves, specs: Sequence[ModelSpec], packed_digest: str, is_int8: bool) -> None:
        self.layout = f"kernels {SOURCE_DIGEST}, runner {KV_DIGEST}, panels of {PANEL}, weights {packed_digest}"
        self.layout += ", int8 codes" if is_int8 else ""
        self._pool, self.page_bytes = pool, pool.shape[1] * pool.itemsize
        layers = zip(kv_starts(*specs, is_int8=is_int8), _layers(specs, is_int8), strict=False)
        self._layers = [(start, layer) for start, layer in layers if layer.heads]

    def copy(self, source: int, target: int) -> None:
        self._pool[target] = self._pool[source]

    def copy_token(self, source: int, target: int) -> None:
        """From one slot to another. A slot is page * PAGE + the place in the page."""
        (from_page, from_place), (to_page, to_place) = divmod(source, PAGE), divmod(target, PAGE)
        for read, written in zip(
            self._by_token(self._pool[from_page]), self._by_token(self._pool[to_page]), strict=True
        ):
            written[_token(written, to_place)] = read[_token(read, from_place)]

    def export(self, page: int, count: int) -> Bytes:
        data = self._pool[page].copy()
        if count < PAGE:
            for view in self._by_token(data):
                outer, inner = _token(view, count)
                view[outer, inner:] = view[outer + 1 :] = 0
            for start, layer in self._layers:
                if indexer := layer.indexer:
                    data[start + layer.index_start + count // indexer.group * indexer.size : start + layer.length] = 0
        exported: Bytes = data.view(np.uint8)
        return exported

    def load(self, page: int, data: Bytes) -> None:
        self._pool[page] = data.view(np.uint16)

    def host_bytes(self, page: int) -> Bytes:
        data: Bytes = self._pool[page].view(np.uint8)
        return data

    def _by_token(self, page: Halves) -> Iterator[NDArray[Any]]:
        for start, layer in self._layers:
            yield from layer.by_token(page[start:])
