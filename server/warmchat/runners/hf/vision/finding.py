"""Finds a model's vision tower, or says why its images must be off. Nothing here keeps it from serving text."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from warmchat.errors import Unsuitable, first_line
from warmchat.models.checkpoint import Checkpoint
from warmchat.runners.hf.vision.projector import Projector
from warmchat.runners.hf.vision.sources import FolderTower, ProjectorTower, TowerSource
from warmchat.runners.hf.vision.tower import Vision, is_fused, tower_dtype
from warmchat.runners.interface import Runner

INPUT_NAMES = {
    "axes": "positions with several axes",
    "spans": "attention in both directions",
    "deepstack": "embeddings for several layers",
}


def find_tower(checkpoint: Checkpoint) -> TowerSource | None:
    """None for a text model. It needs only a folder's config, or a GGUF's headers. Raises `Unsuitable`."""
    with _as_unsuitable(checkpoint):
        if path := checkpoint.container.projector:
            return ProjectorTower(checkpoint, Projector(path))
        return FolderTower(checkpoint) if checkpoint.is_wrapped else None


def may_take_images(checkpoint: Checkpoint) -> bool:
    """As far as that is known before it is loaded."""
    with suppress(Unsuitable):
        return find_tower(checkpoint) is not None
    return False


def tower_bytes(checkpoint: Checkpoint, precision: str, most_tokens: int | None) -> int:
    """The memory that its tower takes once it has been loaded, or 0 if it has none that can be."""
    with suppress(Unsuitable), _as_unsuitable(checkpoint):
        if source := find_tower(checkpoint):
            return source.size(tower_dtype(precision), is_fused=is_fused(source, precision), most_tokens=most_tokens)
    return 0


def open_vision(checkpoint: Checkpoint, runner: Runner, most_tokens: int | None) -> Vision | None:
    """None for a text model. No weights are read. Raises `Unsuitable`."""
    if (source := find_tower(checkpoint)) is None:
        return None
    with _as_unsuitable(checkpoint):
        family = source.family(source.config, source.text_config, source.processor_settings(), most_tokens)
        source.check_weights()
    if lacking := [INPUT_NAMES[each] for each in family.needs if each not in runner.image_inputs]:
        raise Unsuitable(f"they need {' and '.join(lacking)}, which the {runner.name} runner on {runner.device} lacks")
    return Vision(family, source, runner.device, runner.precision)


@contextmanager
def _as_unsuitable(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each family and processor validates its settings in its own way
        path = checkpoint.container.projector
        cause = first_line(error) if first_line(error).isprintable() else repr(first_line(error))
        raise Unsuitable(f"the tower in {path.name} cannot be used: {cause}" if path else cause) from error
