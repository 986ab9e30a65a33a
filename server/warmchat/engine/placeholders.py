"""Placeholder embeddings: prompt positions whose embedding is given, such as an image patch or a soft prompt's row.

Each has a negative token id made from its content, so the prefix cache tells them apart as it does real tokens.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float32]  # embeddings, one row for each position


class Block(Protocol):
    """Embeddings that are computed together, such as one tile of an image. It must be hashable."""

    def rows(self) -> Future[Rows]:
        """Start to compute them. The engine's thread calls it, only if their KV is missing, so it must not block."""


class Placeholder(NamedTuple):
    block: Block
    row: int  # in the block's embeddings
    token: int  # the real token id that the model's own input has here, such as its image token


def placeholder_ids(digest: bytes, count: int) -> list[int]:
    """Distinct negative ids for the content that has this digest."""
    # 64 extra, to make up for duplicates.
    numbers = np.frombuffer(hashlib.shake_128(digest).digest(4 * (count + 64)), "<u4") >> 1
    return list(dict.fromkeys(-1 - number for number in numbers.tolist()))[:count]


WakeWhenDone = Callable[[list[Future[Any]]], None]  # wakes the engine once all of the futures are done


class PlaceholderEmbeddings:
    """The placeholders of one prompt, by negative id, and the embeddings computed for them so far."""

    def __init__(self, table: Mapping[int, Placeholder]) -> None:
        self._table = table
        self._blocks: dict[Block, Future[Rows]] = {}
        self.failure: BaseException | None = None

    def token(self, token: int) -> int:
        """The real token id for any id of the prompt."""
        return self._table[token].token if token < 0 else token

    def ready(self, tokens: Sequence[int], wake_when_done: WakeWhenDone | None) -> int:
        """How many leading `tokens` have their embeddings.

        Only with `wake_when_done` does it start to compute the first missing block.
        """
        for index, token in enumerate(tokens):
            if token >= 0:
                continue
            block = self._table[token].block
            if block not in self._blocks and wake_when_done:
                self._blocks[block] = block.rows()
                wake_when_done([self._blocks[block]])
            future = self._blocks.get(block)
            if future is None or not future.done():
                return index
            failure = CancelledError() if future.cancelled() else future.exception()
            if failure:
                self.failure = failure
                return index
        return len(tokens)

    def resolve(self, tokens: Sequence[int]) -> tuple[list[int], dict[int, Rows]]:
        """A segment's real token ids, and its embeddings by index. All of `tokens` must be `ready`."""
        placeholders = {index: self._table[token] for index, token in enumerate(tokens) if token < 0}
        embeddings = {index: self._blocks[each.block].result()[each.row] for index, each in placeholders.items()}
        return list(map(self.token, tokens)), embeddings
