"""Finds the files that a model's name stands for, without opening them. It needs no torch."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from warmchat.errors import StartupError
from warmchat.models.files import folder as files
from warmchat.models.files.folder import SeparateAdapter
from warmchat.models.files.gguf_names import choose_parts, has_only_gguf
from warmchat.models.files.hub import Found, cached_model, fetch_all_but_weights
from warmchat.models.progress import Progress
from warmchat.models.weights.gguf.header import is_gguf
from warmchat.models.weights.lora_config import adapter_errors, read_lora_config

Result = TypeVar("Result", Found, Found | None)  # only a search that does not ask the Hub can give None
Search = Callable[[str, str | None, str | None], Result]  # takes a path or a Hub name, a tag and a revision


def search_for(
    name: str, revision: str | None, search: Search[Result], may_open: Callable[[str], bool] = lambda _: True
) -> tuple[Result, SeparateAdapter | None]:
    """Where the weights are. If `name` is only an adapter, those are its base model's, and the adapter comes too."""
    source, tag = _split_tag(name)
    if revision and (local := Path(source).expanduser()).exists():
        kind = "folder" if local.is_dir() else "file"
        raise StartupError(f"--revision applies to a Hugging Face name, but {source!r} is a {kind}")
    found = search(source, tag, revision)
    if found and not found.download and found.path.is_dir() and files.is_lone_adapter(files.file_names(found.path)):
        return _locate_base(name, found.path, search, may_open)
    return found, None


def _locate_base(
    name: str, adapter: Path, search: Search[Result], may_open: Callable[[str], bool]
) -> tuple[Result, SeparateAdapter]:
    with adapter_errors(name):
        config = read_lora_config(adapter)
        if not (base_name := config.base_model_name_or_path):
            raise ValueError(f"its {files.ADAPTER_CONFIG} has no base_model_name_or_path")
    if not may_open(base_name):
        raise StartupError(f"the adapter {name} needs {base_name!r:.200}, which --allow-model does not name")
    needs_base = f"the adapter {name} needs its base model"
    try:
        base = search(_base_source(base_name, adapter), None, config.revision)
    except StartupError as error:
        raise StartupError(f"{needs_base}: {error}") from error
    if base and not base.path.is_dir():
        raise StartupError(f"{needs_base}: {base_name!r} is a GGUF, and merging needs safetensors weights")
    if base and files.has_adapter(base.path):
        raise StartupError(f"the base model of {name}, {base_name}, has an adapter too: only one can be merged")
    return base, SeparateAdapter(adapter, base_name)


def on_this_machine(source: str, tag: str | None, revision: str | None) -> Found | None:
    if (path := Path(source).expanduser()).exists():
        return Found(_model_at(source, path, tag))
    if path.suffix == ".gguf" and not tag:
        raise StartupError(f"there is no file {source!r}; for one on Hugging Face, write owner/repo:{path.name}")
    cached = cached_model(source, tag, revision)
    return Found(_model_at(source, cached, None)) if cached else None


def anywhere(progress: Progress, source: str, tag: str | None, revision: str | None) -> Found:
    return on_this_machine(source, tag, revision) or fetch_all_but_weights(source, tag, revision, progress)


def _split_tag(name: str) -> tuple[str, str | None]:
    """`owner/repo:Q4_K_M` or `folder:Q4_K_M` as its two parts. A path that exists may have a colon of its own."""
    source, _, tag = name.rpartition(":")
    is_source = "/" in source or Path(source).expanduser().is_dir()
    return (source, tag) if source and tag and is_source and not Path(name).expanduser().exists() else (name, None)


def _model_at(name: str, path: Path, tag: str | None) -> Path:
    """A folder with a model or an adapter, or one file of a GGUF model. Raises if `path` holds none of these."""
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


def _base_source(base_name: str, adapter: Path) -> str:
    """PEFT records a relative path as it was typed, which may have been in the adapter's folder or beside it."""
    places = (Path(base_name).expanduser(), adapter / base_name, adapter.parent / base_name)
    return next(
        (str(place) for place in places if place.is_dir() and files.has_weights(files.file_names(place))), base_name
    )
