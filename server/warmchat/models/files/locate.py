"""Turns the name that a user gave into a checkpoint, on this machine or on the Hugging Face Hub."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from warmchat.errors import StartupError
from warmchat.model_names import is_ollama_name
from warmchat.models.checkpoint import Checkpoint, SeparateAdapter
from warmchat.models.files import folder as files
from warmchat.models.files.container import TextContainer
from warmchat.models.files.gguf import GgufContainer, open_checkpoint
from warmchat.models.files.gguf_names import check_parts, choose_parts, has_only_gguf, part_names
from warmchat.models.files.hub import Found, cached_model, fetch_all_but_weights, fetch_weights
from warmchat.models.files.ollama import open_ollama
from warmchat.models.files.outline import make_outline
from warmchat.models.progress import Progress
from warmchat.models.weights.gguf.file import reading
from warmchat.models.weights.gguf.header import is_gguf
from warmchat.models.weights.gguf.reader import open_file
from warmchat.models.weights.lora_config import adapter_errors, read_lora_config

Result = TypeVar("Result", Found, Found | None)  # only a search that does not ask the Hub can give None
Search = Callable[[str, str | None, str | None], Result]  # takes a path or a Hub name, a tag and a revision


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
    """The model or adapter in a folder, in a GGUF file, in Ollama's folder, or on the Hugging Face Hub.

    `before_download` gets a checkpoint that has its config but no weights yet, and can raise to refuse it. A GGUF has
    its config in the same file as its weights, so `before_gguf_download` gets only their size in bytes.
    `may_open` is asked about the base model that an adapter names.
    """
    if is_ollama_name(name):
        if revision:
            raise StartupError(f"--revision applies to a Hugging Face name, but {name!r} is Ollama's: give it a tag")
        return _with_tensors(open_ollama(name, cache_dir))
    found, adapter = _locate(name, revision, partial(_search_everywhere, progress), may_open)
    if found.download:
        if found.path.is_dir():
            before_download(Checkpoint(name, found.path, adapter, cache_dir))
        else:
            before_gguf_download(found.download.model_bytes)
        fetch_weights(found.download, progress)
    return _open(name, found.path, adapter, cache_dir, progress)


def open_downloaded(name: str) -> Checkpoint | None:
    """None if the model is not all on this machine. The Hub is not contacted."""
    if is_ollama_name(name):
        return _with_tensors(open_ollama(name, None))
    found, adapter = _locate(name, None, _search_this_machine)
    return _open(name, found.path, adapter) if found else None


def fetch_config(name: str) -> Checkpoint | None:
    """Download all but a model's weights. None for a GGUF that is not downloaded, as its config is in the same file."""
    if is_ollama_name(name):
        return open_downloaded(name)
    found, adapter = _locate(name, None, partial(_search_everywhere, lambda *_: None))
    if not found.download:
        return _open(name, found.path, adapter)
    return Checkpoint(name, found.path, adapter) if found.path.is_dir() else None


@contextmanager
def previewed(name: str, revision: str | None) -> Iterator[tuple[Checkpoint, bool]]:
    """The model, and whether its weights are on this machine. If not, none are downloaded: it is an outline."""
    search = partial(_search_everywhere, lambda *_: None)
    found, adapter = (None, None) if is_ollama_name(name) else _locate(name, revision, search)
    if not (found and found.download):
        yield _open(name, found.path, adapter) if found else _with_tensors(open_ollama(name, None)), True
        return
    with TemporaryDirectory(prefix="warmchat-", ignore_cleanup_errors=True) as folder:
        try:
            yield _open(name, make_outline(found.download, found.path, Path(folder)), adapter), False
        except StartupError as error:
            raise StartupError(str(error).replace(folder, found.download.repository)) from error


@contextmanager
def without_weights(name: str, revision: str | None) -> Iterator[Checkpoint]:
    """A model of which only the tokenizer, template and defaults will be read, so it may be of any architecture."""
    folder = Path(name).expanduser()
    if is_ollama_name(name):
        yield open_ollama(name, None)
        return
    if folder.is_dir() and files.has_tokenizer(files.file_names(folder)):
        found, adapter = Found(folder), None
    else:
        found, adapter = _locate(name, revision, partial(_search_everywhere, lambda *_: None))
    if found.path.is_dir():
        yield Checkpoint(name, found.path, adapter, model_file=TextContainer(name, found.path))
        return
    with TemporaryDirectory(prefix="warmchat-", ignore_cleanup_errors=True) as scratch:
        path = make_outline(found.download, found.path, Path(scratch)) if found.download else found.path
        with reading(name):
            file = open_file(_gguf_parts(name, path))
        yield Checkpoint(name, path.parent, model_file=GgufContainer(name, file, None))


def _open(
    name: str,
    path: Path,
    adapter: SeparateAdapter | None,
    cache_dir: Path | None = None,
    progress: Progress | None = None,
) -> Checkpoint:
    if path.is_dir():
        return _with_tensors(Checkpoint(name, path, adapter, cache_dir))
    return _with_tensors(open_checkpoint(name, _gguf_parts(name, path), cache_dir, progress))


def _with_tensors(checkpoint: Checkpoint) -> Checkpoint:
    if not checkpoint.tensor_files:
        raise StartupError(f"the weights of {checkpoint.name} hold no tensors")
    return checkpoint


def _locate(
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


def _search_this_machine(source: str, tag: str | None, revision: str | None) -> Found | None:
    if (path := Path(source).expanduser()).exists():
        return Found(_model_at(source, path, tag))
    if path.suffix == ".gguf" and not tag:
        raise StartupError(f"there is no file {source!r}; for one on Hugging Face, write owner/repo:{path.name}")
    cached = cached_model(source, tag, revision)
    return Found(_model_at(source, cached, None)) if cached else None


def _search_everywhere(progress: Progress, source: str, tag: str | None, revision: str | None) -> Found:
    return _search_this_machine(source, tag, revision) or fetch_all_but_weights(source, tag, revision, progress)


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


def _gguf_parts(name: str, any_part: Path) -> list[Path]:
    parts = part_names(any_part.name)
    check_parts(name, parts, [part for part in parts if any_part.with_name(part).is_file()])
    return [any_part.with_name(part) for part in parts]


def _base_source(base_name: str, adapter: Path) -> str:
    """PEFT records a relative path as it was typed, which may have been in the adapter's folder or beside it."""
    places = (Path(base_name).expanduser(), adapter / base_name, adapter.parent / base_name)
    return next(
        (str(place) for place in places if place.is_dir() and files.has_weights(files.file_names(place))), base_name
    )
