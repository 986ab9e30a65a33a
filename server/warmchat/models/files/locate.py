"""Turns the name that a user gave into a checkpoint, on this machine or on the Hugging Face Hub."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from warmchat.errors import StartupError
from warmchat.models.checkpoint import Checkpoint, SeparateAdapter, adapter_errors, has_adapter
from warmchat.models.files import folder as files
from warmchat.models.files.gguf_names import check_parts, choose_parts, has_only_gguf, part_names
from warmchat.models.files.hub import DownloadChecks, fetch_model
from warmchat.models.progress import Progress
from warmchat.models.weights.gguf.checkpoint import open_checkpoint
from warmchat.models.weights.gguf.header import is_gguf
from warmchat.models.weights.lora_config import read_lora_config


def find_checkpoint(
    name: str,
    progress: Progress,
    *,
    revision: str | None = None,
    cache_dir: Path | None = None,
    before_download: Callable[[Checkpoint], None] = lambda _: None,
    before_gguf_download: Callable[[int], None] = lambda _: None,
    may_open: Callable[[str], bool] = lambda _: True,
) -> Checkpoint:
    """The model or adapter in a folder, in a GGUF file, or on the Hugging Face Hub.

    `before_download` gets a checkpoint that has its config but no weights yet, and can raise to refuse it. A GGUF has
    its config in the same file as its weights, so `before_gguf_download` gets only their size in bytes.
    `may_open` is asked about the base model that an adapter names.
    """
    source, tag = _split_tag(name)
    if revision and (local := Path(source).expanduser()).exists():
        kind = "folder" if local.is_dir() else "file"
        raise StartupError(f"--revision applies to a Hugging Face name, but {source!r} is a {kind}")
    in_folder = partial(Checkpoint, name, cache_dir=cache_dir)
    checks = DownloadChecks(lambda folder: before_download(in_folder(folder)), before_gguf_download)
    path = _find_path(source, tag, revision, progress, checks)
    checkpoint = in_folder(path) if path.is_dir() else open_checkpoint(name, _gguf_parts(name, path), cache_dir)
    if path.is_dir() and files.is_lone_adapter(files.file_names(path)):
        checkpoint = _with_base(checkpoint, progress, before_download, may_open)
    if not checkpoint.tensor_files:
        raise StartupError(f"the weights of {name} hold no tensors")
    return checkpoint


def _split_tag(name: str) -> tuple[str, str | None]:
    """`owner/repo:Q4_K_M` or `folder:Q4_K_M` as its two parts. A path that exists may have a colon of its own."""
    source, _, tag = name.rpartition(":")
    is_source = "/" in source or Path(source).expanduser().is_dir()
    return (source, tag) if source and tag and is_source and not Path(name).expanduser().exists() else (name, None)


def _find_path(name: str, tag: str | None, revision: str | None, progress: Progress, checks: DownloadChecks) -> Path:
    """A folder with a model or an adapter, or one file of a GGUF model."""
    path = Path(name).expanduser()
    if not path.exists():
        if path.suffix == ".gguf" and not tag:
            raise StartupError(f"there is no file {name!r}; for one on Hugging Face, write owner/repo:{path.name}")
        path, tag = fetch_model(name, tag, revision, progress, checks), None
    if not path.is_dir():
        if not is_gguf(path):
            raise files.refuse_file(name, path)
        if tag:
            raise StartupError(f"model {name!r} is a file, so leave out :{tag}")
        return path
    names = files.file_names(path)
    if tag:  # a repository may keep each quantisation in a folder of its own
        names |= {file.relative_to(path).as_posix() for file in path.glob("*/*") if file.is_file()}
    if tag or has_only_gguf(names):
        return path / choose_parts(name, names, tag)[0]
    files.check_file_names(name, names)
    if not files.is_lone_adapter(names):
        files.check_shards(name, path)
    return path


def _gguf_parts(name: str, any_part: Path) -> list[Path]:
    parts = part_names(any_part.name)
    check_parts(name, parts, [part for part in parts if any_part.with_name(part).is_file()])
    return [any_part.with_name(part) for part in parts]


def _with_base(
    adapter: Checkpoint,
    progress: Progress,
    before_download: Callable[[Checkpoint], None],
    may_open: Callable[[str], bool],
) -> Checkpoint:
    """The checkpoint for a folder that holds only an adapter, whose config names the base model."""
    with adapter_errors(adapter.name):
        config = read_lora_config(adapter.folder)
        if not (base_name := config.base_model_name_or_path):
            raise ValueError(f"its {files.ADAPTER_CONFIG} has no base_model_name_or_path")
    if not may_open(base_name):
        raise StartupError(f"the adapter {adapter.name} needs {base_name!r:.200}, which --allow-model does not name")
    merged = replace(adapter, separate_adapter=SeparateAdapter(adapter.folder, base_name))
    source = _base_source(base_name, adapter.folder)

    def refuse_gguf(*_: object) -> None:
        raise StartupError(f"{base_name!r} is a GGUF, and merging needs safetensors weights")

    checks = DownloadChecks(lambda folder: before_download(replace(merged, folder=folder)), refuse_gguf)
    try:
        base = _find_path(source, None, config.revision, progress, checks)
        if not base.is_dir():
            refuse_gguf()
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
