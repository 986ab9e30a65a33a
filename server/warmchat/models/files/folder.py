"""The files that make up a model in a folder, and the reason when some are missing."""

import json
import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warmchat.errors import StartupError, first_line

log = logging.getLogger(__name__)

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt")
VOCABULARY_SUFFIXES = (".model", ".tiktoken")
SOFT_PROMPT_TYPES = ("PROMPT_TUNING", "P_TUNING")  # of a PEFT adapter
NATIVE_OPTIONS = "warmchat.options"  # in an embedded generation config: defaults under the server's own names
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
LFS_POINTER = "it is a Git LFS pointer: run git lfs pull"
DRAFT_HEAD_PREFIXES = ("mtp-", "eagle3-", "dflash-", "dspark-")  # llama.cpp's names for them
DRAFT_HEAD = "a draft head for speculative decoding, which cannot run alone: use the GGUF of the model that it is for"


@dataclass(frozen=True)
class SeparateAdapter:
    """An adapter that is not in its base model's folder."""

    folder: Path
    base_name: str


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if the file does not exist."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise StartupError(f"cannot read {path}: expected a JSON object, got {type(content).__name__}")
    return content


def file_names(folder: Path) -> set[str]:
    """The files directly in a folder. A broken link, as a pruned Hub cache may have, does not count."""
    try:
        return {path.name for path in folder.iterdir() if path.is_file()}
    except OSError as error:
        raise StartupError(f"cannot read {folder}: {error.strerror}") from error


def has_weights(names: Collection[str]) -> bool:
    return WEIGHTS in names or INDEX in names


def has_tokenizer(names: Collection[str]) -> bool:
    return any(name in VOCABULARY_FILES or name.endswith(VOCABULARY_SUFFIXES) for name in names)


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_draft_head_name(name: str) -> bool:
    """Only the start of the file's name counts, as a whole model with such a head may be `Qwen-MTP-Q8_0.gguf`."""
    return is_gguf_name(name) and name.rpartition("/")[2].lower().startswith(DRAFT_HEAD_PREFIXES)


def is_soft_prompt(folder: Path) -> bool:
    return read_json(folder / ADAPTER_CONFIG).get("peft_type") in SOFT_PROMPT_TYPES


def is_lone_adapter(names: Collection[str]) -> bool:
    """Whether these files are an adapter whose base model is elsewhere. Some trainers save a config.json with it."""
    return ADAPTER_CONFIG in names and not has_weights(names)


def has_adapter(folder: Path) -> bool:
    """Whether the folder has an adapter to merge. A soft prompt is not one."""
    names = file_names(folder)
    if ADAPTER_WEIGHTS in names and ADAPTER_CONFIG not in names:
        raise StartupError(
            f"{folder} has an {ADAPTER_WEIGHTS} but no {ADAPTER_CONFIG}: "
            "add the config to merge the adapter, or remove the adapter to serve the weights as they are"
        )
    if ADAPTER_CONFIG not in names or is_soft_prompt(folder):
        return False
    if not any(name.startswith("adapter_model.") for name in names):  # as after merging one into the weights
        log.warning("No adapter is merged, as %s has an %s but no %s", folder, ADAPTER_CONFIG, ADAPTER_WEIGHTS)
        return False
    return True


def weight_map(folder: Path) -> dict[str, str]:
    shards = read_json(folder / INDEX).get("weight_map")
    if not (isinstance(shards, dict) and shards and all(isinstance(shard, str) for shard in shards.values())):
        raise StartupError(f"cannot read {folder / INDEX}: it has no weight_map from tensors to files")
    return shards


def weight_names(folder: Path) -> list[str]:
    """The files that should hold the weights. As in transformers, a single file takes precedence over an index."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    return sorted(set(weight_map(folder).values()))


def weight_files(folder: Path) -> list[Path]:
    return [folder / name for name in weight_names(folder)]


def is_lfs_pointer(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(64).startswith(b"version https://git-lfs")
    except OSError:
        return False


def check_file_names(name: str, names: Collection[str]) -> None:
    """Raise unless a folder or Hub repository with these files holds a model or an adapter."""
    if is_lone_adapter(names):
        return
    if not has_weights(names):
        raise StartupError(f"model {name!r} {_why_no_weights(names)}")
    if CONFIG not in names:
        raise StartupError(f"model {name!r} has weights but no {CONFIG}")


def _why_no_weights(names: Collection[str]) -> str:
    def first(*suffixes: str) -> str | None:
        return min((name for name in names if name.endswith(suffixes) and name != "training_args.bin"), default=None)

    if ADAPTER_WEIGHTS in names:
        return f"has {ADAPTER_WEIGHTS} but no {ADAPTER_CONFIG}"
    if found := first(".safetensors"):
        return f"has {found}, but neither {WEIGHTS} nor the {INDEX} that lists its shards"
    if found := first(*PICKLE_SUFFIXES):
        return f"has only pickled weights ({found}), which can run code when read: convert them to safetensors"
    if found := min(filter(is_draft_head_name, names), default=None):
        return f"has only {found}, {DRAFT_HEAD}"
    if found := first(".gguf"):
        return f"has {found}, which is not a language model, and no other weights"
    if CONFIG in names:
        return f"has a {CONFIG} but no weights: expected {WEIGHTS} or {INDEX}"
    return f"has neither a {CONFIG} nor weights: expected the folder that holds {CONFIG} and {WEIGHTS}"


def check_shards(name: str, folder: Path, available: Collection[str] = ()) -> None:
    """Raise unless each weight file is in the folder, or among those that are `available` to download."""
    shards = weight_names(folder)
    if missing := [shard for shard in shards if shard not in available and not (folder / shard).is_file()]:
        raise StartupError(f"model {name!r} lacks {len(missing)} of its {len(shards)} shards, such as {min(missing)}")


def refuse_file(name: str, path: Path) -> StartupError:
    """The error for a model name that is the path of a file other than a GGUF."""
    if path.with_name(CONFIG).exists() or path.with_name(ADAPTER_CONFIG).exists():
        return StartupError(f"model {name!r} is a file: give its folder, {path.absolute().parent}")
    return StartupError(f"model {name!r} is a file: expected a folder with {CONFIG} and safetensors weights, or a GGUF")
