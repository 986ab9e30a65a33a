"""Placeholder embeddings: prompt positions whose embedding is given, such as an image patch or a soft prompt's row.

Each has a negative token id made from its content, so the prefix cache tells them apart as it does real tokens.
"""

import bisect
import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from warmchat.runners.interface import Segment

RECENT_IMAGES = 4  # each of which takes a further page, and on a hybrid a saved state

Rows = NDArray[np.float32]  # for each position, an entry of `Segment.embeddings`


class Layout(NamedTuple):
    """How a block's positions lie in a prompt. They always follow one another."""

    length: int
    columns: int = 0  # if not 0, they are a grid, and RoPE is given each one's row and column
    is_span: bool = False  # they attend to one another in both directions
    ends_image: bool = False


class Block(Protocol):
    """Embeddings that are computed together, such as one tile of an image."""

    @property
    def layout(self) -> Layout: ...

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


@dataclass(slots=True)
class _Placed:
    """A block at one place in a prompt."""

    block: Block
    token: int
    start: int
    stop: int
    offset_before: int  # the RoPE offset of the text before it
    offset_after: int
    rows: Future[Rows] | None = None


class PlaceholderEmbeddings:
    """The placeholders of one prompt, and the embeddings computed for them so far."""

    def __init__(self, prompt: Sequence[int], placeholders: Sequence[Placeholder]) -> None:
        """There is one of `placeholders` for each negative id. They go by position, as two images may share an id."""
        self._real_tokens: dict[int, int] = {}
        self._blocks: list[_Placed] = []
        self.failure: BaseException | None = None
        positions, offset = (position for position, token in enumerate(prompt) if token < 0), 0
        for position, (block, row, token) in zip(positions, placeholders, strict=True):
            self._real_tokens[prompt[position]] = token
            if not row:
                length, columns = block.layout.length, block.layout.columns
                # The text after a grid goes on from the grid's largest row or column.
                after = offset + max(columns, length // columns) - length if columns else offset
                self._blocks.append(_Placed(block, token, position, position + length, offset, after))
                offset = after
        self._stops = [placed.stop for placed in self._blocks]
        # A later prompt that resumed even one token before these would have to encode the whole image again.
        self.last_image_ends = tuple(each.stop for each in self._blocks if each.block.layout.ends_image)[
            -RECENT_IMAGES:
        ]

    def token(self, token: int) -> int:
        """The real token id for any id of the prompt."""
        return self._real_tokens.get(token, token)

    def rope_offset(self, length: int) -> int:
        """`Segment.rope_offset` for the text that follows this many tokens."""
        passed = bisect.bisect_right(self._stops, length)
        return self._blocks[passed - 1].offset_after if passed else 0

    def span_cut_at(self, length: int) -> range | None:
        """The span that the first `length` tokens end inside, if there is one."""
        spans = (range(each.start, each.stop) for each in self._between(length, length) if each.block.layout.is_span)
        return next(spans, None)

    def chunk_length(self, start: int, wanted: int, most: int) -> int:
        """How many tokens to compute from `start` on, so that no span is cut.

        That is `wanted` or fewer, unless a longer span begins at `start`. It is taken whole if it is within `most`.
        """
        span = self.span_cut_at(start + wanted)
        if span is None:
            return wanted
        return len(span) if span.start == start and len(span) <= most else span.start - start

    def ready(self, start: int, count: int, wake_when_done: WakeWhenDone | None) -> int:
        """How many of the `count` tokens from `start` on come before the first that lacks its embedding.

        Only with `wake_when_done` does it start to compute that one's block.
        """
        for passed in self._blocks[: bisect.bisect_right(self._stops, start)]:
            passed.rows = None  # they have KV, and a large image's rows take a hundred megabytes
        for placed in self._between(start, start + count) if count else ():
            if placed.rows is None and wake_when_done:
                placed.rows = placed.block.rows()
                wake_when_done([placed.rows])
            if placed.rows and placed.rows.done():
                self.failure = CancelledError() if placed.rows.cancelled() else placed.rows.exception()
                if not self.failure:
                    continue
            return max(0, placed.start - start)
        return count

    def fill(self, segment: Segment) -> None:
        """Give a segment its real token ids, embeddings, RoPE positions and spans. All of it must be `ready`."""
        start, end, tokens = segment.start, segment.end, list(segment.tokens)
        embeddings, axis_positions, spans = {}, {}, []
        text_start = start
        for placed in self._between(start, end):
            assert placed.rows
            rows, columns = placed.rows.result(), placed.block.layout.columns
            positions = range(max(start, placed.start), min(end, placed.stop))
            for position in positions:
                tokens[position - start], embeddings[position - start] = placed.token, rows[position - placed.start]
            if placed.block.layout.is_span:
                spans.append(positions)
            if columns:
                # A segment has one offset, which is that of its last text. Earlier text gets positions of its own.
                for position in range(text_start, positions.start):
                    shifted = position + placed.offset_before
                    axis_positions[position - start] = (shifted, shifted, shifted)
                corner, text_start = placed.start + placed.offset_before, positions.stop
                for position in positions:
                    row, column = divmod(position - placed.start, columns)
                    axis_positions[position - start] = (corner, corner + row, corner + column)
        segment.tokens, segment.embeddings, segment.spans = tokens, embeddings, spans
        segment.axis_positions, segment.rope_offset = axis_positions, self.rope_offset(end)

    def _between(self, start: int, end: int) -> Iterator[_Placed]:
        """The blocks that end after `start`, and begin before `end`."""
        for placed in self._blocks[bisect.bisect_right(self._stops, start) :]:
            if placed.start >= end:
                return
            yield placed
