"""A batch as the kernels read it: one array of integers, padded to a size that a graph was captured for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from warmchat.runners.hf.pool import PAGE
from warmchat.runners.interface import Segment

ITEM_FIELDS, ROW_FIELDS = 6, 3  # see `kernels/gpu/attention.py`
NARROW, WIDE, TALL = 16, 64, 128  # queries in one item: for decoding, short extends and prompts
NARROW_ROWS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128)
WIDE_ROWS = (16, 32, 48, 64, 96, 128, 192, 256)
MOST_SPLITS = 32
LEAST_KEYS = 128  # in an item, and a multiple of the keys that a kernel takes at a time
ITEMS_PER_PROCESSOR = 2

Array = TypeVar("Array")


class Fields(NamedTuple, Generic[Array]):
    tokens: Array
    positions: Array
    slots: Array  # page * PAGE + place in the page, or -1 to write nothing
    wanted: Array  # rows whose logits are wanted
    rows: Array
    items: Array
    tables: Array  # every sequence's pages, end to end


@dataclass(frozen=True, slots=True)
class Bucket:
    rows: int
    wanted: int
    height: int
    items: int
    splits: int  # items that one row's keys may be spread over

    def fields(self, array: Array) -> Fields[Array]:
        """Views of a NumPy array or a tensor. Each starts on 16 bytes, or Triton would compile variants."""
        views, start = [], 0
        for size in self._sizes:
            views.append(array[start : start + size])  # type: ignore[index]
            start += -(-size // 4) * 4
        return Fields._make([*views, array[start:]])  # type: ignore[index]

    def length(self, pages: int) -> int:
        return sum(-(-size // 4) * 4 for size in self._sizes) + max(1, pages)

    @property
    def _sizes(self) -> tuple[int, ...]:
        return self.rows, self.rows, self.rows, self.wanted, self.rows * ROW_FIELDS, self.items * ITEM_FIELDS


class Planner:
    def __init__(self, group: int, kv_heads: int, processors: int, head_bytes: int) -> None:
        """`group` is the most query heads for one KV head in any layer, and `head_bytes` the largest head."""
        self._group = group
        self._busy_items = -(-ITEMS_PER_PROCESSOR * processors // kv_heads)  # enough to fill the device
        least, most = 1 << (group - 1).bit_length(), TALL if head_bytes <= 256 else WIDE  # shared memory limits it
        self._narrow, self._wide, self._tall = (max(least, min(height, most)) for height in (NARROW, WIDE, TALL))
        self.buckets = [self._padded(rows, self._narrow) for rows in NARROW_ROWS]
        self.buckets += [self._padded(rows, self._wide) for rows in WIDE_ROWS]

    def bucket_for(self, batch: Sequence[Segment]) -> Bucket | None:
        rows, longest = sum(len(segment.tokens) for segment in batch), max(len(segment.tokens) for segment in batch)
        heights = [self._narrow] if longest * self._group <= self._narrow else []
        for height in (*heights, self._wide):
            if fitting := [bucket for bucket in self.buckets if bucket.height == height and bucket.rows >= rows]:
                return min(fitting, key=lambda bucket: bucket.rows)
        return None

    def exact(self, batch: Sequence[Segment]) -> Bucket:
        """For a batch that runs without a graph."""
        rows, wanted = sum(len(segment.tokens) for segment in batch), sum(segment.logits for segment in batch)
        tiles = self._tiles(batch, self._tall)
        splits = MOST_SPLITS if tiles < self._busy_items else 1
        return Bucket(rows, wanted, self._tall, tiles + self._busy_items * (splits > 1), splits)

    def fill(self, bucket: Bucket, batch: Sequence[Segment], array: NDArray[np.int32]) -> None:
        """Padding rows have no slot and no item, so they neither write nor read a page."""
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        wanted: list[int] = []
        rows: list[int] = []
        items: list[int] = []
        tables: list[int] = []
        tile, keys = bucket.height // self._group, self._keys_per_item(bucket, batch)
        for segment in batch:
            start, end, pages, row = segment.start, segment.end, segment.pages, len(tokens)
            if end > len(pages) * PAGE:  # the kernels check no bounds
                raise ValueError(f"position {end} lies beyond the sequence's pages")
            tokens += segment.tokens
            positions += range(start, end)
            slots += [-1 if segment.read_only else pages[at // PAGE] * PAGE + at % PAGE for at in range(start, end)]
            wanted += range(len(tokens) - segment.logits, len(tokens))
            for first in range(start, end, tile):
                count, first_item = min(tile, end - first), len(items) // ITEM_FIELDS
                ranges = range(0, first + count, keys)
                for key in ranges:
                    items += (row + first - start, count, first, len(tables), key, key + keys)
                for place in range(count):
                    rows += (first_item, len(ranges), place)
            tables += pages
        array[:] = 0
        fields = bucket.fields(array)
        fields.slots[:] = -1
        for field, values in zip(fields, (tokens, positions, slots, wanted, rows, items, tables), strict=True):
            field[: len(values)] = values

    def _padded(self, rows: int, height: int) -> Bucket:
        return Bucket(rows, rows, height, rows + self._busy_items, MOST_SPLITS)

    def _tiles(self, batch: Sequence[Segment], height: int) -> int:
        return sum(-(-len(segment.tokens) // (height // self._group)) for segment in batch)

    def _keys_per_item(self, bucket: Bucket, batch: Sequence[Segment]) -> int:
        """Each tile has one item, and the spare items go where the keys are, so no history is left to one processor."""
        tile = bucket.height // self._group
        work = sum(-(-len(segment.tokens) // tile) * segment.end for segment in batch)
        longest = max((segment.end for segment in batch), default=1)
        keys = max(-(-work // self._busy_items), -(-longest // bucket.splits))
        return -(-keys // LEAST_KEYS) * LEAST_KEYS
