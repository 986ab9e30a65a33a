"""Finds the models that are on this machine, without loading or downloading any weights."""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import constants

from warmchat.models.files.gguf_names import has_only_gguf, tags_of
from warmchat.models.files.ollama_folder import ollama_names

if TYPE_CHECKING:
    from warmchat.models.checkpoint import Checkpoint


def downloaded_names() -> Iterator[str]:
    """The models in the Hugging Face cache that have weights, and Ollama's. Each GGUF is named with its tag."""
    for main in sorted(Path(constants.HF_HUB_CACHE).glob("models--*/refs/main")):
        name = main.parents[1].name.removeprefix("models--").replace("--", "/")
        folder = main.parents[1] / "snapshots" / main.read_text().strip()
        names = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
        if has_only_gguf(names):
            yield from (f"{name}:{tag}" for tag in tags_of(names))
        elif any(each.endswith(".safetensors") for each in names):
            yield name
    yield from ollama_names()


def local_names(pattern: str) -> list[str]:
    """The folders and files that a pattern matches, written as it is."""
    home = str(Path.home()) if pattern.startswith("~/") else ""
    found = glob.glob("*".join(map(glob.escape, (home + pattern[bool(home) :]).split("*"))))  # noqa: PTH207
    return sorted(f"~{path.removeprefix(home)}" if home else path for path in found)


def size_on_disk(checkpoint: "Checkpoint") -> int:
    return sum(path.stat().st_size for path in checkpoint.container.weight_paths)
