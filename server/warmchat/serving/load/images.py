"""Switches a model's images on, or finds why they must be off. Its tower is loaded later, by the first image."""

from typing import TYPE_CHECKING, Any, NamedTuple

from warmchat.errors import Unsuitable
from warmchat.prompt.multimodal.images import ImageEncoder
from warmchat.runners.interface import Runner
from warmchat.serving.load.memory_plan import MemoryPlan
from warmchat.settings import Settings
from warmchat.sizes import format_size

if TYPE_CHECKING:
    from warmchat.models.checkpoint import Checkpoint


class LoadedImages(NamedTuple):
    encoder: ImageEncoder | None = None
    size: int = 0  # of the tower, in bytes
    why_off: str = ""  # empty for a text model

    @property
    def notes(self) -> dict[str, str]:
        """For the start-up banner."""
        if self.encoder:
            return {"images": f"on: the first one loads the vision tower, which takes {format_size(self.size)}"}
        return {"images": f"off: {self.why_off}"} if self.why_off else {}


SWITCHED_OFF = LoadedImages(why_off="--image-tokens is 0")


def load_images(
    checkpoint: "Checkpoint", tokenizer: Any, runner: Runner, plan: MemoryPlan, settings: Settings
) -> LoadedImages:
    from warmchat.runners.hf.vision.finding import open_vision  # here, as it needs torch

    if settings.image_tokens == 0:
        return SWITCHED_OFF
    try:
        if (vision := open_vision(checkpoint, runner, settings.image_tokens)) is None:
            return LoadedImages()
        _check_room(size := vision.size, plan)
        return LoadedImages(ImageEncoder(vision, tokenizer, runner.vocabulary, settings.max_image_pixels), size)
    except Unsuitable as error:
        return LoadedImages(why_off=str(error))


def has_room_for_tower(size: int, plan: MemoryPlan) -> bool:
    """A tower never stops a model from loading. Unless the KV cache's size is fixed, it leaves that as much again."""
    left = plan.room.size - plan.total
    return not plan.room.is_enforced or size <= (left if plan.model.kv else left // 2)


def _check_room(size: int, plan: MemoryPlan) -> None:
    if not has_room_for_tower(size, plan):
        left = max(0, plan.room.size - plan.total)
        raise Unsuitable(
            f"its vision tower needs {format_size(size)}, and the model leaves {format_size(left)} for that and its "
            "KV cache (--no-memory-check tries anyway)"
        )
