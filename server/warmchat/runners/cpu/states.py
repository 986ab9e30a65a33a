"""The fused runner's recurrent states: the size of one, and their pool."""

import numpy as np

from warmchat.cache.types import Bytes
from warmchat.models.spec.model import AttentionSpec, ModelSpec
from warmchat.models.spec.recurrent import ShortConvSpec
from warmchat.runners.cpu.kernels.layout import Floats
from warmchat.runners.cpu.kernels.target import PAGE, PANEL


def slot_floats(spec: ModelSpec) -> int:
    floats = history_floats(spec) + sum(map(indexer_floats, spec.attentions))
    for mixer in spec.recurrent_mixers:  # the convolution's last inputs, and the matrix of each head
        floats += (mixer.taps - 1) * mixer.channels + (
            0 if isinstance(mixer, ShortConvSpec) else mixer.key_size * mixer.width
        )
    if spec.streams:
        floats += sum((each.taps - 1) * each.length for each in spec.ngrams) * spec.streams.count * spec.hidden
    return floats


def history_floats(spec: ModelSpec) -> int:
    """A slot begins with the last few tokens, if the model embeds n-grams."""
    return max((each.length + -each.length % PANEL for each in spec.ngrams), default=0)


def indexer_floats(attention: AttentionSpec) -> int:
    """See `indexer.pool_keys`."""
    return attention.indexer.size + 2 * len(attention.rope.frequencies) if attention.indexer and attention.rope else 0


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

    def host_bytes(self, page: int) -> Bytes:
        data: Bytes = self._pool[page].view(np.uint8)
        return data
