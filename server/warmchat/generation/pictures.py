"""Turns a sent image into prompt text, and the embeddings that stand in for its placeholders."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from warmchat.engine.stand_ins import StandIn

if TYPE_CHECKING:
    from warmchat.runners.checkpoint import Checkpoint


class BadImage(ValueError):
    """The message names the cause."""


@dataclass(frozen=True, slots=True)
class Picture:
    text: str  # takes the place of the template's marker
    stand_ins: dict[int, StandIn]  # one for each placeholder in `text`, in order


class Pictures:
    marker: str
    token: int

    def open(self, url: str) -> Picture:
        raise BadImage("this model takes no images")

    def close(self) -> None:
        pass


def load_pictures(
    checkpoint: "Checkpoint", tokenizer: Any, device: str, precision: str, max_pixels: int
) -> Pictures | None:
    return None
