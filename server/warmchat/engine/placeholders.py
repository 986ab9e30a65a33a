"""Prompt positions that hold a given embedding, such as a piece of an image, in place of a token's own.

Each has a negative id made from its content, so the cache tells them apart as it does tokens.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float32]


class Block(Protocol):
    """Embeddings that are computed together. It must be hashable."""

    def rows(self) -> Future[Rows]:
        """Called on the engine's thread, and only when their KV is missing. It must not block."""


class Placeholder(NamedTuple):
    block: Block
    row: int
    token: int  # the placeholder that the model's own input would have here


def placeholder_ids(digest: bytes, count: int) -> list[int]:
    """Distinct ids for the content that has this digest."""
    numbers = np.frombuffer(hashlib.shake_128(digest).digest(4 * (count + 64)), "<u4") >> 1
    return list(dict.fromkeys(-1 - number for number in numbers.tolist()))[:count]


WakeWhenDone = Callable[[list[Future[Any]]], None]  # is given work after which there should be another plan


class PlaceholderEmbeddings:
    """Those of one prompt."""

    def __init__(self, table: Mapping[int, Placeholder]) -> None:
        self._table = table
        self._blocks: dict[Block, Future[Rows]] = {}
        self.failure: BaseException | None = None

    def token(self, token: int) -> int:
        return self._table[token].token if token < 0 else token

    def ready(self, tokens: Sequence[int], watch: WakeWhenDone | None) -> int:
        """How many of `tokens` can be read now. With `watch`, the first block that is missing is started."""
        for index, token in enumerate(tokens):
            if token >= 0:
                continue
            block = self._table[token].block
            if block not in self._blocks and watch:
                self._blocks[block] = block.rows()
                watch([self._blocks[block]])
            if not (rows := self._blocks.get(block)) or not rows.done():
                return index
            if failure := CancelledError() if rows.cancelled() else rows.exception():
                self.failure = failure
                return index
        return len(tokens)

    def resolve(self, tokens: Sequence[int]) -> tuple[list[int], dict[int, Rows]]:
        """A segment's tokens and embeddings, for tokens that are `ready`."""
        own = {index: self._table[token] for index, token in enumerate(tokens) if token < 0}
        embeddings = {index: self._blocks[each.block].result()[each.row] for index, each in own.items()}
        return list(map(self.token, tokens)), embeddings
