"""A batch as the kernels read it: one array of integers, padded to a size that a graph was captured for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from warmchat.runners.batch import NO_SLOT, FlatBatch
from warmchat.runners.cuda.gpu import Gpu
from warmchat.runners.cuda.ops.sizes import width
from warmchat.runners.cuda.tiles import NARROW, TALL, WIDE, tallest_item
from warmchat.runners.hf.pool import KVLayout
from warmchat.runners.interface import Segment

ITEM_FIELDS, TOKEN_FIELDS, SEGMENT_FIELDS = 6, 3, 3  # see `kernels/attention.py` and `kernels/recurrent.py`
FIRST_KEY = 4  # which of an item's fields that is
AXES = 3  # time, row and column
NARROW_TOKENS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512)
WIDE_TOKENS = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
MAX_SPLITS, MAX_SPLITS_OF_MANY, MANY_TOKENS = 32, 8, 64  # many tokens nearly fill the device as they are
MIN_KEYS = 128  # in an item, and a multiple of the keys that a kernel takes at a time
ITEMS_PER_SM = 2

Array = TypeVar("Array")


class BatchArrays(NamedTuple, Generic[Array]):
    """The parts of a batch's one array, as views of it."""

    tokens: Array
    rope_positions: Array
    rope_variants: Array
    slots: Array  # page * PAGE + place in the page, or -1 to write nothing
    leads: Array  # how many later tokens each one sees, in layers where an image's tokens see each other
    axis_positions: Array  # [token, AXES]; a text token has its RoPE position on each
    logits_indices: Array  # tokens whose logits are wanted
    token_items: Array  # which attention items hold each token's results
    items: Array
    segments: Array  # these two are for recurrent mixers
    state_targets: Array
    tables: Array  # every sequence's pages, end to end


class Sparsity(NamedTuple):
    """Of a model whose attention reads only the keys that an indexer chooses, which differ from token to token."""

    most_keys: int  # that a token reads
    graph_positions: int  # the longest sequence that a graph can take


@dataclass(frozen=True, slots=True)
class Bucket:
    """The sizes that a batch is padded to."""

    tokens: int
    segments: int
    logits_indices: int
    height: int  # queries in one attention item: its tokens times the query heads for one KV head
    items: int
    splits: int  # items that one token's keys may be spread over
    positions: int  # in the longest sequence, at most; 0 if there is no indexer to need it

    @property
    def is_for_decoding(self) -> bool:
        return self.height == NARROW and self.tokens == self.segments

    def fields(self, array: Array) -> BatchArrays[Array]:
        """Views of a NumPy array or a tensor. Each starts on 16 bytes, or Triton would compile variants."""
        views, start = [], 0
        for size in self._sizes:
            views.append(array[start : start + size])  # type: ignore[index]
            start += -(-size // 4) * 4
        return BatchArrays._make([*views, array[start:]])  # type: ignore[index]

    def length(self, pages: int) -> int:
        return sum(-(-size // 4) * 4 for size in self._sizes) + max(1, pages)

    @property
    def _sizes(self) -> tuple[int, ...]:
        attention = self.tokens * TOKEN_FIELDS, self.items * ITEM_FIELDS
        recurrence = self.segments * SEGMENT_FIELDS, self.tokens
        return *[self.tokens] * 5, self.tokens * AXES, self.logits_indices, *attention, *recurrence


class Planner:
    def __init__(
        self, group: int, kv_heads: int, sm_count: int, tallest: int, sparsity: Sparsity | None = None
    ) -> None:
        """`group` is the most query heads for one KV head in any layer, and `tallest` the most queries in an item."""
        self._group, self._sparsity = group, sparsity
        self._items_to_fill_gpu = -(-ITEMS_PER_SM * sm_count // kv_heads)
        heights = (max(width(group), min(height, tallest)) for height in (NARROW, WIDE, TALL))
        self._narrow, self._wide, self._tall = heights
        self.buckets = [self._padded(tokens, self._narrow) for tokens in NARROW_TOKENS]
        self.buckets += [self._padded(tokens, self._wide) for tokens in WIDE_TOKENS if self._wide != self._narrow]

    @classmethod
    def for_layers(cls, gpu: Gpu, kv_layout: KVLayout, sparsity: Sparsity | None = None) -> "Planner":
        parts = [part for layer in kv_layout.layers for part in layer]
        tallest = min(tallest_item(gpu, width(each.shape[3]), each.element_size()) for each in parts)
        kv_heads = min(each.shape[1] for each in parts)
        return cls(kv_layout.widest_group, kv_heads, gpu.sm_count, NARROW if sparsity else tallest, sparsity)

    def bucket_for(self, batch: Sequence[Segment]) -> Bucket | None:
        if self._sparsity and max(segment.end for segment in batch) > self._sparsity.graph_positions:
            return None
        tokens, longest = sum(len(segment.tokens) for segment in batch), max(len(segment.tokens) for segment in batch)
        heights = [self._narrow] if longest * self._group <= self._narrow else []
        for height in (*heights, self._wide):
            if fitting := [bucket for bucket in self.buckets if bucket.height == height and bucket.tokens >= tokens]:
                return min(fitting, key=lambda bucket: bucket.tokens)
        return None

    def exact(self, batch: Sequence[Segment]) -> Bucket:
        """For a batch that runs without a graph."""
        tokens, logits_indices = sum(len(segment.tokens) for segment in batch), sum(segment.logits for segment in batch)
        tiles = self._tiles(batch, self._tall)
        splits = MAX_SPLITS if tiles < self._items_to_fill_gpu else 1
        items = tiles + self._items_to_fill_gpu * (splits > 1)
        positions = max(segment.end for segment in batch) if self._sparsity else 0
        return Bucket(tokens, len(batch), logits_indices, self._tall, items, splits, positions)

    def fill(self, bucket: Bucket, batch: FlatBatch, array: NDArray[np.int32]) -> None:
        """Padding tokens have no slot and no item, so they neither write nor read a page."""
        token_items: list[int] = []
        items: list[int] = []
        tile, keys = self._tile(bucket.height), self._keys_per_item(bucket, batch.segments)
        for segment, token, table in zip(batch.segments, batch.token_starts, batch.table_starts, strict=True):
            for first in range(segment.start, segment.end, tile):
                count, first_item = min(tile, segment.end - first), len(items) // ITEM_FIELDS
                lead = batch.leads.get(token + first + count - 1 - segment.start, 0)
                ranges = range(0, self._keys_read(first + count + lead), keys)
                for key in ranges:
                    items += (token + first - segment.start, count, first, table, key, key + keys)
                for place in range(count):
                    token_items += (first_item, len(ranges), place)
        segments: list[int] = []
        for segment, token, source in zip(batch.segments, batch.token_starts, batch.state_sources, strict=False):
            segments += (token, len(segment.tokens), source)
        array[:] = 0
        fields = bucket.fields(array)
        fields.slots[:] = NO_SLOT
        lists = BatchArrays(
            batch.tokens, batch.rope_positions, batch.rope_variants, batch.slots, [], [], batch.logits_indices,
            token_items, items, segments, batch.state_targets, batch.page_tables,
        )  # fmt: skip
        for field, values in zip(fields, lists, strict=True):
            field[: len(values)] = values
        axis_positions = fields.axis_positions.reshape(-1, AXES)
        axis_positions[:] = fields.rope_positions[:, None]
        for index, axes in batch.axis_positions.items():
            axis_positions[index] = axes
        for index, lead in batch.leads.items():
            fields.leads[index] = lead

    def _padded(self, tokens: int, height: int) -> Bucket:
        splits = MAX_SPLITS if tokens < MANY_TOKENS else MAX_SPLITS_OF_MANY
        positions = self._sparsity.graph_positions if self._sparsity else 0
        return Bucket(tokens, tokens, tokens, height, tokens + self._items_to_fill_gpu, splits, positions)

    def _tile(self, height: int) -> int:
        """The tokens in an item, which all read the same keys."""
        return 1 if self._sparsity else height // self._group

    def _keys_read(self, length: int) -> int:
        return min(length, self._sparsity.most_keys) if self._sparsity else length

    def _tiles(self, batch: Sequence[Segment], height: int) -> int:
        return sum(-(-len(segment.tokens) // self._tile(height)) for segment in batch)

    def _keys_per_item(self, bucket: Bucket, batch: Sequence[Segment]) -> int:
        """Each tile of queries needs one item. Further items split long histories, to keep every processor busy."""
        tile = self._tile(bucket.height)
        work = sum(-(-len(segment.tokens) // tile) * self._keys_read(segment.end) for segment in batch)
        longest = self._keys_read(max((segment.end for segment in batch), default=1))
        keys = max(-(-work // self._items_to_fill_gpu), -(-longest // bucket.splits))
        return -(-keys // MIN_KEYS) * MIN_KEYS
