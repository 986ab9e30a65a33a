"""Turns the name that a user gave into a checkpoint, on this machine or on the Hugging Face Hub."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from warmchat.errors import StartupError
from warmchat.model_names import is_ollama_name
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.files import folder as files
from warmchat.models.files.container import TextContainer
from warmchat.models.files.folder import SeparateAdapter
from warmchat.models.files.gguf import GgufContainer, open_checkpoint
from warmchat.models.files.gguf_names import check_parts, part_names
from warmchat.models.files.hub import Found, fetch_weights
from warmchat.models.files.ollama import open_ollama
from warmchat.models.files.outline import make_outline
from warmchat.models.files.search import anywhere, on_this_machine, search_for
from warmchat.models.progress import Progress
from warmchat.models.weights.gguf.file import reading
from warmchat.models.weights.gguf.reader import open_file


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
    found, adapter = search_for(name, revision, partial(anywhere, progress), may_open)
    if found.download:
        if found.path.is_dir():
            before_download(Checkpoint(name, found.path, adapter, cache_dir))
        else:
            before_gguf_download(found.download.model_bytes)
        fetch_weights(found.download, progress)
    return _open(name, found.path, adapter, cache_dir, progress)


def open_downloaded(name: str, revision: str | None = None, cache_dir: Path | None = None) -> Checkpoint | None:
    """None if the model is not all on this machine. The Hub is not contacted."""
    if is_ollama_name(name):
        return _with_tensors(open_ollama(name, cache_dir))
    found, adapter = search_for(name, revision, on_this_machine)
    return _open(name, found.path, adapter, cache_dir) if found else None


def fetch_config(name: str) -> Checkpoint | None:
    """Download all but a model's weights. None for a GGUF that is not downloaded, as its config is in the same file."""
    if is_ollama_name(name):
        return open_downloaded(name)
    found, adapter = search_for(name, None, partial(anywhere, lambda *_: None))
    if not found.download:
        return _open(name, found.path, adapter)
    return Checkpoint(name, found.path, adapter) if found.path.is_dir() else None


@contextmanager
def previewed(name: str, revision: str | None) -> Iterator[tuple[Checkpoint, bool]]:
    """The model, and whether its weights are on this machine. If not, none are downloaded: it is an outline."""
    search = partial(anywhere, lambda *_: None)
    found, adapter = (None, None) if is_ollama_name(name) else search_for(name, revision, search)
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
        found, adapter = search_for(name, revision, partial(anywhere, lambda *_: None))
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


def _gguf_parts(name: str, any_part: Path) -> list[Path]:
    parts = part_names(any_part.name)
    check_parts(name, parts, [part for part in parts if any_part.with_name(part).is_file()])
    return [any_part.with_name(part) for part in parts]
