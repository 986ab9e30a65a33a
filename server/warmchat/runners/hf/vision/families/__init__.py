"""One module for each kind of vision tower. Its `FAMILY` is an `ImageFamily`."""

import importlib
import pkgutil
from typing import Any

from warmchat.errors import Unsuitable
from warmchat.runners.hf.vision.family import ImageFamily
from warmchat.runners.hf.vision.projector import Projector


def _families() -> list[type[ImageFamily]]:
    return [importlib.import_module(f"{__name__}.{module.name}").FAMILY for module in pkgutil.iter_modules(__path__)]


def family_of(whole: Any) -> type[ImageFamily]:
    """For a whole model's config. Raises `Unsuitable` if there is none."""
    for family in _families():
        if whole.model_type in family.model_types:
            return family
    raise Unsuitable(f"only the text model of this {whole.model_type} checkpoint is served")


def family_of_projector(projector: Projector, text: Any) -> type[ImageFamily]:
    """Likewise for a GGUF's tower, and the config of the model that it came with."""
    for family in _families():
        if text.model_type in family.text_types and projector.kind in (None, family.projector_type):
            return family
    kind = f"{projector.kind!r:.40} " if projector.kind else ""
    raise Unsuitable(f"the server runs no {kind}tower for a {text.model_type} model")
