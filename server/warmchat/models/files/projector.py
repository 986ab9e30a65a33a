"""Finds a GGUF model's image projector (`mmproj`), which llama.cpp keeps in a file of its own."""

import logging
from pathlib import Path

from warmchat.errors import StartupError
from warmchat.models.files.gguf_names import is_quantisation, projectors_for
from warmchat.models.files.hub import fetch_sibling, sibling_names, sibling_path
from warmchat.models.progress import Progress
from warmchat.models.weights.gguf.header import read_header

log = logging.getLogger(__name__)

# The architectures whose vision towers the server runs. Any other's projector is neither downloaded nor opened.
WITH_IMAGES = ("gemma3", "gemma4", "qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe", "qwen4exp")
TYPE_KEYS = ("clip.vision.projector_type", "clip.projector_type")  # the first is for a file that also has sound


def projector_beside(model: Path, progress: Progress | None) -> Path | None:
    """With `progress`, one that the model's Hub repository has is downloaded. If that fails, images are off."""
    neighbour, names = model, projectors_for(model.name, sibling_names(model))
    if not names and is_quantisation(model.parent.name):  # a repository may keep each in a folder of its own
        neighbour, names = model.parent, projectors_for(model.name, sibling_names(model.parent))
    if found := next((path for name in names if (path := sibling_path(neighbour, name)).is_file()), None):
        return found
    if not (names and progress):
        return None
    try:
        return fetch_sibling(neighbour, names[0], progress)
    except StartupError as error:
        log.warning("Images are off, as %r cannot be downloaded: %s", names[0], error)
        return None


def projector_type(path: Path) -> str | None:
    """Empty for a file that does not say. None, with a warning, for one that cannot be read."""
    try:
        metadata = read_header(path).metadata
    except StartupError as error:
        log.warning("Images are off: %s", error)
        return None
    return next((str(metadata[key]) for key in TYPE_KEYS if key in metadata), "")
