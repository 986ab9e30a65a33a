"""Finds or downloads a model's files, and reads its tensors one at a time."""

import copy
import hashlib
import io
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors, hf_hub_download, list_repo_files, snapshot_download
from safetensors import SafetensorError, safe_open
from tqdm import tqdm
from transformers import AutoConfig

from warmchat.errors import StartupError, Unsuitable, first_line

Progress = Callable[[str, int, int], None]  # stage, done, total (0 when unknown)

SMALL_FILES = (".json", ".jinja", ".model", ".txt", ".tiktoken")
# In these families an image is only embeddings for an ordinary language model, so the runners see that model alone.
VISION_FAMILIES = ("idefics3", "smolvlm")
TEXT_PREFIX = "model.text_model."


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path

    @cached_property
    def whole_config(self) -> Any:
        try:
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read the config of {self.name}: {first_line(error)}") from error

    @property
    def has_vision(self) -> bool:
        return self.whole_config.model_type in VISION_FAMILIES

    @cached_property
    def config(self) -> Any:
        """Of the model that a runner runs."""
        if not self.has_vision:
            return self.whole_config
        text = copy.deepcopy(self.whole_config.text_config)
        text.tie_word_embeddings = self.whole_config.tie_word_embeddings
        if quantisation := getattr(self.whole_config, "quantization_config", None):
            text.quantization_config = quantisation
        return text

    @property
    def context(self) -> int | None:
        """The longest sequence that the model was made for, if it says."""
        text = self.config.get_text_config()
        return getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)

    @cached_property
    def fingerprint(self) -> str:
        """Changes when the config or the weights do. The Hub's cache names each file after its content."""
        digest = hashlib.sha256((self.folder / "config.json").read_bytes())
        for path in _weight_files(self.folder):
            real, status = path.resolve(), path.stat()
            identity = real.name if real.parent.name == "blobs" else f"{real} {status.st_mtime_ns}"
            digest.update(f"{identity} {status.st_size}".encode())
        return digest.hexdigest()[:24]

    @cached_property
    def tensor_files(self) -> dict[str, tuple[Path, str]]:
        """Each tensor's file, and its name there."""
        files: dict[str, tuple[Path, str]] = {}
        for path in _weight_files(self.folder):
            with safe_open(path, "pt") as tensors:
                names = tensors.keys()
            files.update({name.replace(TEXT_PREFIX, "model."): (path, name) for name in names})
        return files

    def tensor(self, name: str) -> torch.Tensor:
        """One tensor, in float32."""
        if name == "lm_head.weight" and name not in self.tensor_files and self.config.tie_word_embeddings:
            name = "model.embed_tokens.weight"
        if name not in self.tensor_files:
            raise Unsuitable(f"the checkpoint has no tensor {name}")
        path, stored_name = self.tensor_files[name]
        with safe_open(path, "pt") as tensors:
            tensor: torch.Tensor = tensors.get_tensor(stored_name)
        return tensor.float()


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    names = json.loads(index.read_text())["weight_map"].values() if index.exists() else ["model.safetensors"]
    return [folder / name for name in sorted(set(names))]


def _has_model(folder: Path) -> bool:
    return (folder / "config.json").exists() and all(path.exists() for path in _weight_files(folder))


def _download(name: str, progress: Progress) -> Path:
    class Reporter(tqdm):  # type: ignore[misc]
        """Takes the place of the Hub's own progress bar."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            progress(f"Downloading {self.desc.rstrip(': ')}", int(self.n), int(self.total or 0))

    progress("Downloading", 0, 0)
    files = [file for file in list_repo_files(name) if "/" not in file]
    folder = snapshot_download(name, allow_patterns=[file for file in files if file.endswith(SMALL_FILES)] or "*.json")
    # The weights come last, so that having them means having everything.
    for file in files:
        if file.startswith("model") and file.endswith(".safetensors"):
            hf_hub_download(name, file, revision=Path(folder).name, tqdm_class=Reporter)
    return Path(folder)


def _from_hub(name: str, progress: Progress) -> Path:
    try:
        cached = Path(snapshot_download(name, local_files_only=True, allow_patterns=["config.json"]))
        if _has_model(cached):
            return cached
    except errors.HFValidationError:
        raise StartupError(f"model {name!r} is neither a folder nor a Hugging Face name such as owner/model") from None
    except errors.LocalEntryNotFoundError:
        pass
    try:
        return _download(name, progress)
    except errors.HfHubHTTPError as error:
        if error.response.status_code in (401, 403, 404):
            raise StartupError(
                f"model {name!r} was not found on Hugging Face: check the name, or set HF_TOKEN if it is gated"
            ) from None
        raise StartupError(f"cannot download {name!r}: {first_line(error)}") from error
    except Exception as error:  # the Hub's client lets its transport's errors through
        raise StartupError(f"cannot download {name!r}: {first_line(error)}") from error


def find_checkpoint(name: str, progress: Progress) -> Checkpoint:
    """A folder, or a model on the Hugging Face Hub. One that was downloaded before needs no network."""
    local = Path(name).expanduser()
    folder = local if local.is_dir() else _from_hub(name, progress)
    checkpoint = Checkpoint(name, folder)
    try:
        if _has_model(folder) and checkpoint.tensor_files:
            return checkpoint
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise StartupError(f"cannot read the weights of {name}: {first_line(error)}") from error
    raise StartupError(f"model {name!r} needs a config.json and weights in safetensors format")
