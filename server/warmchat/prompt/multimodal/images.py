"""Turns a sent image into prompt text, and the embeddings that stand in for its placeholders."""

import hashlib
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from PIL.Image import Image

from warmchat.engine.placeholders import Placeholder, Rows, placeholder_ids
from warmchat.errors import StartupError
from warmchat.prompt.multimodal.image_files import BadImage, decode, file_in

if TYPE_CHECKING:
    from warmchat.models.checkpoint import Checkpoint
    from warmchat.runners.hf.vision import Pixels, Vision

__all__ = ["BadImage", "ImageEncoder", "PromptImage", "load_image_encoder"]

KEPT_TILES = 64  # whose rows are remembered, so that reading ahead and then a send encode them once
KEPT_CUTS = 4  # images whose pixels wait for their next tile's turn
CHECKS_AT_ONCE = 2  # a decoded image can take hundreds of megabytes


@dataclass(frozen=True, slots=True)
class PromptImage:
    text: str  # takes the place of the template's marker
    placeholders: dict[int, Placeholder]  # one for each placeholder in `text`, in order


@dataclass(frozen=True, slots=True, eq=False)
class Tile:
    rows: Callable[[], Future[Rows]]


class ImageEncoder:
    """Nothing is shared between two `open`s of one image, as timing would reveal that someone else had sent it."""

    def __init__(self, vision: "Vision", marker: str, max_pixels: int) -> None:
        self.marker, self.token = marker, vision.token
        self._vision, self._max_pixels = vision, max_pixels
        self._checks = threading.Semaphore(CHECKS_AT_ONCE)
        self._serials = itertools.count()
        self._worker = ThreadPoolExecutor(1, "vision")
        self._recent: OrderedDict[tuple[int, int], Future[Rows]] = OrderedDict()  # the engine thread's own
        self._cuts: dict[int, list[Pixels]] = {}  # the worker's own

    def open(self, url: str, *, small: bool = False) -> PromptImage:
        """Check the whole image, and keep none of its pixels: its KV may well be cached. Safe on any thread.

        A `small` image is shrunk to one tile.
        """
        with self._checks:
            file = file_in(url)
            width, height = self._decode(file, small).size
        vision, serial = self._vision, next(self._serials)
        labels = vision.tile_labels(width, height)
        tiles = [Tile(partial(self._rows, serial, url, small, index)) for index in range(len(labels))]
        placeholders = [Placeholder(tile, row, self.token) for tile in tiles for row in range(vision.tile_rows)]
        digest = hashlib.sha256(f"{vision.recipe} {vision.size_setting(width, height)}".encode() + file).digest()
        text = "".join(label + self.marker * vision.tile_rows for label in labels) + vision.closing
        return PromptImage(text, dict(zip(placeholder_ids(digest, len(placeholders)), placeholders, strict=True)))

    def close(self) -> None:
        self._worker.shutdown(wait=False, cancel_futures=True)

    def _decode(self, file: bytes, small: bool) -> Image:
        image = decode(file, self._max_pixels)
        if small:
            image.thumbnail((self._vision.side, self._vision.side))
        return image

    def _rows(self, serial: int, url: str, small: bool, index: int) -> Future[Rows]:
        rows = self._recent.pop((serial, index), None)
        if rows is None or (rows.done() and (rows.cancelled() or rows.exception())):
            rows = self._worker.submit(self._embed, serial, url, small, index)
        self._recent[serial, index] = rows
        if len(self._recent) > KEPT_TILES:
            self._recent.popitem(last=False)
        return rows

    def _embed(self, serial: int, url: str, small: bool, index: int) -> Rows:
        tiles = self._cuts.pop(serial, None) or self._vision.cut(self._decode(file_in(url), small))
        if index + 1 < len(tiles):
            self._cuts[serial] = tiles
        if len(self._cuts) > KEPT_CUTS:
            del self._cuts[next(iter(self._cuts))]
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
