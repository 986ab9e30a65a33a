"""Turns an image into prompt text with placeholder tokens, and computes their embeddings on demand."""

import hashlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from warmchat.engine.placeholders import Layout, Placeholder, Rows, placeholder_ids
from warmchat.errors import Unsuitable, first_line
from warmchat.prompt.multimodal.image_files import BadImage, decode, image_bytes, size_of

if TYPE_CHECKING:
    from warmchat.runners.hf.vision.family import ImageFamily, TileLayout

__all__ = ["BadImage", "ImageEncoder", "ImageMarkup", "PromptImage"]

MAX_CACHED_TOKENS = 4096  # tiles' embeddings are cached, so that a read-ahead and its send encode a tile once
MAX_TILED_IMAGES = 4  # images whose preprocessed tiles are kept until the last one is encoded
MAX_CONCURRENT_CHECKS = 2  # a decoded image can take hundreds of megabytes


@dataclass(frozen=True, slots=True)
class PromptImage:
    text: str  # takes the place of the template's marker, and has a marker for each placeholder
    placeholders: dict[int, Placeholder]  # by id, in order
    ids: list[int]  # for each marker in `text`: a placeholder's, or the marker's own where the model reads that


@dataclass(frozen=True, slots=True, eq=False)
class Tile:
    layout: Layout
    rows: Callable[[], Future[Rows]]


@dataclass(eq=False)
class _OpenImage:
    """An image's tiles and embeddings. They are freed with the last prompt that has the image."""

    url: str
    low_detail: bool
    rows: dict[int, Future[Rows]] = field(default_factory=dict)  # by tile; used by the engine's thread only
    tiles: list[Any] | None = None  # until the last one is encoded; used by the worker only


@dataclass(frozen=True, slots=True)
class ImageMarkup:
    """What a prompt without images needs to know of an `ImageFamily`, which describes these fields."""

    marker: str
    around_marker: tuple[str, str]
    image_token: str
    other_tokens: tuple[str, ...]
    fewest_tokens: tuple[int, int]  # at full detail, and at low

    @classmethod
    def of(cls, family: "ImageFamily") -> "ImageMarkup":
        fewest = family.fewest_tokens(low_detail=False), family.fewest_tokens(low_detail=True)
        return cls(family.marker, family.around_marker, family.image_token, family.other_tokens, fewest)


class Vision(Protocol):
    """See `runners/hf/vision/tower.py`."""

    @property
    def family(self) -> "ImageFamily": ...

    @property
    def identity(self) -> str: ...

    def embed(self, tile: Any) -> Rows: ...

    def close(self) -> None: ...


class ImageEncoder:
    """Two `open`s of the same image share nothing, or timing would reveal that someone else had sent it."""

    def __init__(
        self, vision: Vision, tokenizer: Any, vocabulary: int, max_pixels: int, markup: ImageMarkup | None = None
    ) -> None:
        """Raises `Unsuitable` if the tokenizer or the model lacks a token that images need.

        With `markup`, it does not touch `vision` before an image comes.
        """
        self._vision, self._max_pixels = vision, max_pixels
        self.markup = markup = markup or ImageMarkup.of(vision.family)
        ids = {token.content: number for number, token in tokenizer.added_tokens_decoder.items() if number < vocabulary}
        if missing := [token for token in (markup.marker, *markup.other_tokens) if token not in ids]:
            raise Unsuitable(f"its tokenizer lacks the token {missing[0]}")
        self.marker, self.marker_id = markup.marker, ids[markup.marker]
        self.in_template = markup.marker.join(markup.around_marker)  # what a chat template writes for an image
        # Gemma 3's lies past the end of a GGUF's vocabulary. Any token will do there, as its embedding is replaced.
        self._image_token = ids.get(markup.image_token, self.marker_id)
        self._checks = threading.Semaphore(MAX_CONCURRENT_CHECKS)
        self._worker = ThreadPoolExecutor(1, "vision")
        # These limit the memory that open images hold. The least recently used entry comes first.
        self._cached_tiles: OrderedDict[tuple[weakref.ref[_OpenImage], int], int] = OrderedDict()  # with their tokens
        self._tiled_images: OrderedDict[weakref.ref[_OpenImage], None] = OrderedDict()

    def check(self, url: str) -> None:
        with self._checks:
            self._tiles(decode(image_bytes(url), self._max_pixels).size, low_detail=True)

    def fewest_tokens(self, *, low_detail: bool) -> int:
        """No image takes fewer."""
        return self.markup.fewest_tokens[low_detail]

    def count_tokens(self, url: str, *, low_detail: bool) -> int:
        size = size_of(image_bytes(url), self._max_pixels)
        return sum(tile.tokens for tile in self._tiles(size, low_detail=low_detail))

    def open(self, url: str, *, low_detail: bool = False) -> PromptImage:
        """Validate an image and make its placeholders. Safe on any thread.

        The pixels are not kept, since the image's KV may already be cached.
        """
        with self._checks:
            file = image_bytes(url)
            tiles = self._tiles(decode(file, self._max_pixels).size, low_detail=low_detail)
        digest = hashlib.sha256(f"{self._vision.identity} {low_detail}".encode() + file).digest()
        new_ids = iter(placeholder_ids(digest, sum(tile.tokens for tile in tiles)))
        image, text, placeholders, ids = _OpenImage(url, low_detail), "", dict[int, Placeholder](), []
        for index, (label, tokens, columns) in enumerate(tiles):
            layout = Layout(
                tokens, columns, is_span="spans" in self._vision.family.needs, ends_image=index + 1 == len(tiles)
            )
            tile = Tile(layout, partial(self._rows, image, index, tokens))
            own = {next(new_ids): Placeholder(tile, row, self._image_token) for row in range(tokens)}
            text += label + self.marker * tokens
            ids += [*[self.marker_id] * label.count(self.marker), *own]
            placeholders |= own
        return PromptImage(text + self._vision.family.closing, placeholders, ids)

    def close(self) -> None:
        self._vision.close()
        self._worker.shutdown(wait=False, cancel_futures=True)

    def _tiles(self, size: tuple[int, int], *, low_detail: bool) -> "list[TileLayout]":
        try:
            return self._vision.family.tiles(*size, low_detail=low_detail)
        except ValueError as error:
            raise BadImage(f"the model takes no image of {size[0]} x {size[1]} pixels: {first_line(error)}") from None

    def _rows(self, image: _OpenImage, index: int, tokens: int) -> Future[Rows]:
        rows = image.rows.get(index)
        if rows is None or (rows.done() and (rows.cancelled() or rows.exception())):
            rows = image.rows[index] = self._worker.submit(self._embed, image, index)
        cached = self._cached_tiles
        cached[key := (weakref.ref(image), index)] = tokens
        cached.move_to_end(key)
        while len(cached) > 1 and sum(cached.values()) > MAX_CACHED_TOKENS:
            (oldest, its_index), _ = cached.popitem(last=False)
            if evicted := oldest():
                del evicted.rows[its_index]
        return rows

    def _embed(self, image: _OpenImage, index: int) -> Rows:
        tiles, image.tiles = image.tiles, None
        self._tiled_images.pop(weakref.ref(image), None)
        if not tiles:
            tiles = self._vision.family.cut(
                decode(image_bytes(image.url), self._max_pixels), low_detail=image.low_detail
            )
        if index + 1 < len(tiles):
            image.tiles, self._tiled_images[weakref.ref(image)] = tiles, None
        if len(self._tiled_images) > MAX_TILED_IMAGES and (evicted := self._tiled_images.popitem(last=False)[0]()):
            evicted.tiles = None
        return self._vision.embed(tiles[index])
