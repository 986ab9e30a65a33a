"""Turns an image into prompt text with placeholder tokens, and computes their embeddings on demand."""

import hashlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from warmchat.engine.placeholders import Placeholder, Rows, placeholder_ids
from warmchat.errors import StartupError
from warmchat.prompt.multimodal.image_files import MAX_SIDE, BadImage, decode, image_bytes, size_of

if TYPE_CHECKING:
    from warmchat.models.checkpoint import Checkpoint
    from warmchat.runners.hf.vision import Pixels, Vision

__all__ = ["BadImage", "ImageEncoder", "PromptImage", "load_image_encoder"]

MAX_CACHED_TILES = 64  # tile embeddings are cached, so that a read-ahead and its send encode a tile once
MAX_TILED_IMAGES = 4  # images whose preprocessed tiles are kept until the last one is encoded
MAX_CONCURRENT_CHECKS = 2  # a decoded image can take hundreds of megabytes


@dataclass(frozen=True, slots=True)
class PromptImage:
    text: str  # takes the place of the template's marker
    placeholders: dict[int, Placeholder]  # one for each placeholder in `text`, in order


@dataclass(frozen=True, slots=True, eq=False)
class Tile:
    rows: Callable[[], Future[Rows]]


@dataclass(eq=False)
class _OpenImage:
    """An image's tiles and embeddings. They are freed with the last prompt that has the image."""

    url: str
    low_detail: bool
    rows: dict[int, Future[Rows]] = field(default_factory=dict)  # by tile; used by the engine's thread only
    tiles: "list[Pixels] | None" = None  # until the last one is encoded; used by the worker only


class ImageEncoder:
    """Two `open`s of the same image share nothing, or timing would reveal that someone else had sent it."""

    def __init__(self, vision: "Vision", marker: str, max_pixels: int) -> None:
        self.marker, self.token, self.tokens_per_tile = marker, vision.token, vision.tokens_per_tile
        self._vision, self._max_pixels = vision, max_pixels
        self._fewest_tiles = len(vision.tile_labels(MAX_SIDE, 1, low_detail=False))
        self._checks = threading.Semaphore(MAX_CONCURRENT_CHECKS)
        self._worker = ThreadPoolExecutor(1, "vision")
        # These limit the memory that open images hold. The least recently used entry comes first.
        self._cached_tiles: OrderedDict[tuple[weakref.ref[_OpenImage], int], None] = OrderedDict()
        self._tiled_images: OrderedDict[weakref.ref[_OpenImage], None] = OrderedDict()

    def check(self, url: str) -> None:
        with self._checks:
            decode(image_bytes(url), self._max_pixels)

    def fewest_tokens(self, *, low_detail: bool) -> int:
        """What the thinnest image takes."""
        return self.tokens_per_tile * (1 if low_detail else self._fewest_tiles)

    def count_tokens(self, url: str, *, low_detail: bool) -> int:
        size = size_of(image_bytes(url), self._max_pixels)
        return self.tokens_per_tile * len(self._vision.tile_labels(*size, low_detail=low_detail))

    def open(self, url: str, *, low_detail: bool = False) -> PromptImage:
        """Validate an image and make its placeholders. Safe on any thread.

        The pixels are not kept, since the image's KV may already be cached. With `low_detail` it is one tile.
        """
        with self._checks:
            file = image_bytes(url)
            width, height = decode(file, self._max_pixels).size
        vision, image = self._vision, _OpenImage(url, low_detail)
        labels = vision.tile_labels(width, height, low_detail=low_detail)
        tiles = [Tile(partial(self._rows, image, index)) for index in range(len(labels))]
        placeholders = [Placeholder(tile, row, self.token) for tile in tiles for row in range(vision.tokens_per_tile)]
        digest = hashlib.sha256(f"{vision.preprocessing} {low_detail}".encode() + file).digest()
        text = "".join(label + self.marker * vision.tokens_per_tile for label in labels) + vision.closing
        return PromptImage(text, dict(zip(placeholder_ids(digest, len(placeholders)), placeholders, strict=True)))

    def close(self) -> None:
        self._worker.shutdown(wait=False, cancel_futures=True)

    def _rows(self, image: _OpenImage, index: int) -> Future[Rows]:
        rows = image.rows.get(index)
        if rows is None or (rows.done() and (rows.cancelled() or rows.exception())):
            rows = image.rows[index] = self._worker.submit(self._embed, image, index)
        self._cached_tiles[key := (weakref.ref(image), index)] = None
        self._cached_tiles.move_to_end(key)
        if len(self._cached_tiles) > MAX_CACHED_TILES:
            (oldest, its_index), _ = self._cached_tiles.popitem(last=False)
            if evicted := oldest():
                del evicted.rows[its_index]
        return rows

    def _embed(self, image: _OpenImage, index: int) -> Rows:
        tiles, image.tiles = image.tiles, None
        self._tiled_images.pop(weakref.ref(image), None)
        if not tiles:
            tiles = self._vision.cut(decode(image_bytes(image.url), self._max_pixels), low_detail=image.low_detail)
        if index + 1 < len(tiles):
            image.tiles, self._tiled_images[weakref.ref(image)] = tiles, None
        if len(self._tiled_images) > MAX_TILED_IMAGES and (evicted := self._tiled_images.popitem(last=False)[0]()):
            evicted.tiles = None
        return self._vision.embed(tiles[index])


def load_image_encoder(
    checkpoint: "Checkpoint", tokenizer: Any, device: str, precision: str, max_pixels: int
) -> ImageEncoder | None:
    """None for a model that takes no images. `device` and `precision` are the runner's."""
    if not checkpoint.has_vision:
        return None
    from warmchat.runners.hf.vision import Vision

    vision = Vision(checkpoint, device, precision)
    marker = tokenizer.added_tokens_decoder.get(vision.token)
    if marker is None:
        raise StartupError(f"the tokenizer of {checkpoint.name} lacks the image token {vision.token} of its config")
    return ImageEncoder(vision, marker.content, max_pixels)
