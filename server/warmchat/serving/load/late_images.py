"""Switches a recorded model's images on. Its processor and its tower need torch, so the first image opens them."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from warmchat.engine.placeholders import Rows
from warmchat.errors import StartupError, Unsuitable
from warmchat.prompt.multimodal.images import BadImage, ImageEncoder
from warmchat.runners.interface import Runner
from warmchat.runners.threads import default_threads
from warmchat.serving.load.images import SWITCHED_OFF, LoadedImages
from warmchat.serving.load.record import Facts
from warmchat.settings import Settings

if TYPE_CHECKING:
    from warmchat.runners.hf.vision.family import ImageFamily
    from warmchat.runners.hf.vision.tower import Vision


class LateVision:
    """Stands in for a `Vision`, which it opens on whichever thread first needs it."""

    def __init__(self, open_vision: "Callable[[], Vision]") -> None:
        self._open, self._opening = open_vision, threading.Lock()
        self._vision: Vision | None = None

    @property
    def family(self) -> "ImageFamily":
        return self._opened().family

    @property
    def identity(self) -> str:
        return self._opened().identity

    def embed(self, tile: Any) -> Rows:
        return self._opened().embed(tile)

    def close(self) -> None:
        if self._vision:
            self._vision.close()

    def _opened(self) -> "Vision":
        with self._opening:
            self._vision = self._vision or self._open()
            return self._vision


def late_images(facts: Facts, tokenizer: Any, runner: Runner, settings: Settings) -> LoadedImages:
    if not facts.images:
        return SWITCHED_OFF if settings.image_tokens == 0 else LoadedImages()
    vision = LateVision(lambda: _open_vision(facts.fingerprint, runner, settings))
    encoder = ImageEncoder(vision, tokenizer, runner.vocabulary, settings.max_image_pixels, facts.images.markup)
    return LoadedImages(encoder, facts.images.size)


def _open_vision(fingerprint: str, runner: Runner, settings: Settings) -> "Vision":
    import torch

    from warmchat.models.files.locate import open_downloaded
    from warmchat.runners.hf.vision.finding import open_vision

    torch.set_num_threads(settings.threads or default_threads())
    try:
        checkpoint = open_downloaded(settings.model, settings.revision, settings.cache_dir)
        is_same = checkpoint and checkpoint.fingerprint == fingerprint
        vision = open_vision(checkpoint, runner, settings.image_tokens) if checkpoint and is_same else None
    except (StartupError, Unsuitable):
        vision = None
    if not vision:
        raise BadImage("the model's files have changed since it was loaded: restart the server")
    return vision
