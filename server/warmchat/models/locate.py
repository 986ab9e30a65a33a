"""Turns the name that a user gave into a checkpoint, in a folder or on the Hugging Face Hub."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from warmchat.errors import StartupError
from warmchat.models import files
from warmchat.models.checkpoint import Checkpoint, SeparateAdapter, adapter_errors, has_adapter
from warmchat.models.hub import fetch_snapshot
from warmchat.models.lora_config import read_lora_config
from warmchat.models.progress import Progress


def find_checkpoint(
    name: str,
    progress: Progress,
    *,
    revision: str | None = None,
    cache_dir: Path | None = None,
    before_download: Callable[[Checkpoint], None] = lambda _: None,
) -> Checkpoint:
    """The model or adapter in a folder, or on the Hugging Face Hub.

    `before_download` gets a checkpoint that has its config but no weights yet, and can raise to refuse it.
    """
    if revision and Path(name).expanduser().is_dir():
        raise StartupError(f"--revision applies to a Hugging Face name, but {name!r} is a folder")
    in_folder = partial(Checkpoint, name, cache_dir=cache_dir)
    checkpoint = in_folder(_find_folder(name, revision, progress, lambda folder: before_download(in_folder(folder))))
    if files.is_lone_adapter(files.file_names(checkpoint.folder)):
        checkpoint = _with_base(checkpoint, progress, before_download)
    if not checkpoint.tensor_files:
        raise StartupError(f"the weights of {name} hold no tensors")
    return checkpoint


def _find_folder(name: str, revision: str | None, progress: Progress, before_weights: Callable[[Path], None]) -> Path:
    folder = Path(name).expanduser()
    if not folder.exists():
        folder = fetch_snapshot(name, revision, progress, before_weights)
    elif not folder.is_dir():
        raise files.refuse_file(name, folder)
    names = files.file_names(folder)
    files.check_file_names(name, names)
    if not files.is_lone_adapter(names):
        files.check_shards(name, folder)
    return folder


def _with_base(adapter: Checkpoint, progress: Progress, before_download: Callable[[Checkpoint], None]) -> Checkpoint:
    """The checkpoint for a folder that holds only an adapter, whose config names the base model."""
    with adapter_errors(adapter.name):
        config = read_lora_config(adapter.folder)
        if not (base_name := config.base_model_name_or_path):
            raise ValueError(f"its {files.ADAPTER_CONFIG} has no base_model_name_or_path")
    merged = replace(adapter, separate_adapter=SeparateAdapter(adapter.folder, base_name))
    source = _base_source(base_name, adapter.folder)
    try:
        base = _find_folder(
            source, config.revision, progress, lambda folder: before_download(replace(merged, folder=folder))
        )
    except StartupError as error:
        raise StartupError(f"the adapter {adapter.name} needs its base model: {error}") from error
    if has_adapter(base):
        raise StartupError(f"the base model of {adapter.name}, {base_name}, has an adapter too: only one can be merged")
    return replace(merged, folder=base)


def _base_source(base_name: str, adapter: Path) -> str:
    """PEFT records a relative path as it was typed, which may have been in the adapter's folder or beside it."""
    places = (Path(base_name).expanduser(), adapter / base_name, adapter.parent / base_name)
    return next(
        (str(place) for place in places if place.is_dir() and files.has_weights(files.file_names(place))), base_name
    )
