"""Reads what a listing of models shows of each, from its files and without loading it."""

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from warmchat.errors import StartupError

if TYPE_CHECKING:
    from warmchat.models.checkpoint import Checkpoint


@dataclass(frozen=True, slots=True)
class Details:
    family: str = ""
    format: str = ""
    quantisation: str = ""
    parameters: int = 0
    width: int = 0  # of its hidden states
    size: int = 0  # of its weights' files
    modified: float = 0


def read_details(name: str) -> Details | None:
    """None unless the model is on this machine. It needs torch, so call it only after the first load."""
    from warmchat.models.files.locate import open_downloaded

    with suppress(StartupError):
        if checkpoint := open_downloaded(name):
            return details_of(checkpoint)
    return None


def details_of(checkpoint: "Checkpoint") -> Details:
    from warmchat.models.files.sentence_modules import is_embedding_model

    paths, config = checkpoint.container.weight_paths, checkpoint.config.get_text_config()
    is_chat = not is_embedding_model(checkpoint)
    return Details(
        config.model_type,
        "gguf" if paths[0].suffix != ".safetensors" else "safetensors",
        (is_chat and checkpoint.quantisation) or "",
        checkpoint.skeleton.parameters if is_chat else 0,
        getattr(config, "hidden_size", 0),
        sum(path.stat().st_size for path in paths),
        max(path.stat().st_mtime for path in paths),
    )


def has_reasoning(name: str) -> bool:
    from warmchat.models.files.locate import open_downloaded
    from warmchat.models.tokenizer.loading import load_tokenizer
    from warmchat.prompt.template.render import Template

    with suppress(StartupError):
        if checkpoint := open_downloaded(name):
            return Template(load_tokenizer(checkpoint), None).has_reasoning
    return False
