"""Finds a model in the Hugging Face cache, and downloads the files that the cache lacks."""

import glob
import io
import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    errors,
    get_cached_repo_tree,
    get_session,
    hf_hub_download,
    hf_hub_url,
    model_info,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from tqdm import tqdm

from warmchat.errors import StartupError, first_line
from warmchat.models.files import folder as files
from warmchat.models.files.gguf_names import USUAL_TAG, choose_parts, find_parts, has_only_gguf
from warmchat.models.progress import Progress
from warmchat.sizes import format_size

SMALL_FILE_SUFFIXES = (".json", ".jinja", ".model", ".txt", ".tiktoken")
TEMPLATE_FOLDER = "additional_chat_templates"
MODULE_FILE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors)")  # of sentence-transformers
TEMPLATE_FILE = re.compile(r"(tokenizer|processor)_config\.json|chat_template\.\w+")
TIMEOUT_SECONDS = 10
USUAL_FILES = {"tokenizer_config.json", "generation_config.json"}
# A model would start without one of these, but with other tokens, another template or other end tokens.
SETTINGS_FILE = re.compile(
    r"(tokenizer|\w+_config|special_tokens_map|added_tokens|modules)\.json|chat_template\.\w+|"
    rf"{TEMPLATE_FOLDER}/.+|{MODULE_FILE.pattern}|{re.escape(files.ADAPTER_WEIGHTS)}"
)


@dataclass(frozen=True)
class Download:
    """The weight files of a Hub model that the cache lacks."""

    repository: str
    revision: str | None
    folder: Path  # the snapshot that they belong in
    missing: list[str]
    model_bytes: int  # of all its weight files, including any that are in the cache


@dataclass(frozen=True)
class Found:
    path: Path  # a folder with a model or an adapter, or one file of a GGUF model
    download: Download | None = None  # None if the weights are here too


def cached_model(name: str, tag: str | None, revision: str | None) -> Path | None:
    """The folder of a Hub model, or its first file if it is a GGUF. None unless the cache has all that is needed.

    A `tag` chooses among GGUF files. The Hub is not contacted.
    """
    if not (cached := _cached_snapshot(name, revision)):
        return None
    return _cached_gguf(name, tag, cached) or (cached if not tag and _is_complete(name, cached) else None)


def fetch_all_but_weights(name: str, tag: str | None, revision: str | None, progress: Progress) -> Found:
    """Download the config, tokenizer and templates that the cache lacks. A GGUF has none apart from its weights."""
    cached = _cached_snapshot(name, revision)
    has_weights = cached is not None and not tag and _has_all_weights(cached)
    progress("Downloading", 0, 0)
    try:
        # Cached weights are completed from their own commit. The branch may have moved on to other weights.
        return _fetch_small_files(name, tag, cached.name if cached and has_weights else revision)
    except StartupError:
        raise
    except Exception as error:  # the Hub's client lets the errors of its transport through
        reason = _explain(error, name, revision)
        if cached and has_weights and _can_start_from(cached):
            if not (lacking := _lacking_settings(name, cached)):
                return Found(cached)
            raise StartupError(f"{reason} (the cache lacks {', '.join(lacking)})") from error
        raise StartupError(reason) from error


def fetch_weights(download: Download, progress: Progress) -> None:
    name, folder = download.repository, download.folder
    sizes = _cached_listing(name, folder)
    _check_disk_space(name, folder, sum(sizes.get(file, 0) for file in download.missing))
    try:
        for file in download.missing:
            hf_hub_download(name, file, revision=folder.name, tqdm_class=_progress_bar(file, progress))
    except StartupError:
        raise
    except Exception as error:  # the Hub's client lets the errors of its transport through
        raise StartupError(_explain(error, name, download.revision)) from error


def file_size(download: Download, file: str) -> int:
    return _cached_listing(download.repository, download.folder).get(file, 0)


def read_range(download: Download, file: str, start: int, end: int) -> bytes:
    """Some bytes of a file on the Hub. Nothing is put in the cache."""
    name = download.repository
    url = hf_hub_url(name, file, revision=download.folder.name)
    headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    try:
        with get_session().stream("GET", url, headers=headers, timeout=TIMEOUT_SECONDS, follow_redirects=True) as reply:
            hf_raise_for_status(reply)
            if reply.status_code != HTTPStatus.PARTIAL_CONTENT:
                raise OSError(f"{constants.ENDPOINT} does not send parts of files")
            return bytes(reply.read())
    except Exception as error:  # the Hub's client lets the errors of its transport through
        raise StartupError(_explain(error, name, download.revision)) from error


def sibling_names(file: Path) -> Collection[str]:
    """The files beside this one. In the Hub's cache, they are all those of its commit, downloaded or not."""
    place = _place_in_cache(file)
    return (place and _cached_listing(*place)) or files.file_names(file.parent)


def sibling_path(file: Path, sibling: str) -> Path:
    """Where one of the `sibling_names` lies, or will once it is downloaded."""
    place = _place_in_cache(file)
    return place[1] / sibling if place and _cached_listing(*place) else file.with_name(sibling)


def fetch_sibling(file: Path, sibling: str, progress: Progress) -> Path:
    """Download one of the `sibling_names` if need be."""
    path, place = sibling_path(file, sibling), _place_in_cache(file)
    if place and not path.exists() and (download := _download_of(place[0], None, place[1], [sibling])):
        fetch_weights(download, progress)
    return path


def fetch_template_files(name: str) -> Path:
    """A folder with the files of a Hub model that may hold its chat template. The Hub is asked only the first time."""
    cached = _cached_snapshot(name, None)
    listing = _cached_listing(name, cached) if cached else {}
    if cached and listing and all((cached / file).exists() for file in filter(TEMPLATE_FILE.fullmatch, listing)):
        return cached
    try:
        names = [file.rfilename for file in model_info(name, timeout=TIMEOUT_SECONDS).siblings or ()]
        return Path(snapshot_download(name, allow_patterns=[*map(glob.escape, filter(TEMPLATE_FILE.fullmatch, names))]))
    except Exception as error:  # the Hub's client lets the errors of its transport through
        raise StartupError(_explain(error, name, None)) from error


def _place_in_cache(file: Path) -> tuple[str, Path] | None:
    """The repository and the snapshot, for a file in `models--OWNER--NAME/snapshots/COMMIT/`."""
    for folder in file.parents:
        if folder.parent.name == "snapshots" and (repository := folder.parents[1].name).startswith("models--"):
            return repository.removeprefix("models--").replace("--", "/"), folder
    return None


def _cached_snapshot(name: str, revision: str | None) -> Path | None:
    try:
        # With no pattern to match, the client accepts a snapshot whichever files it lacks.
        return Path(snapshot_download(name, revision=revision, local_files_only=True, allow_patterns=[]))
    except errors.HFValidationError:
        raise StartupError(f"model {name!r} is neither a folder nor a Hugging Face name such as owner/model") from None
    except OSError:
        return None


def _small_files(listing: Collection[str]) -> list[str]:
    """Everything that is needed except the base weights: configs, tokenizer, chat templates and any adapter."""
    return [
        file
        for file in listing
        if file == files.ADAPTER_WEIGHTS
        or (file.endswith(SMALL_FILE_SUFFIXES) and file.rpartition("/")[0] in ("", TEMPLATE_FOLDER))
        or MODULE_FILE.fullmatch(file)
    ]


def _weight_shards(folder: Path, listing: Collection[str]) -> list[str]:
    """Only the files that transformers reads. Mistral's repositories hold a second copy under other names."""
    if files.is_lone_adapter(listing):
        return []
    return [files.WEIGHTS] if files.WEIGHTS in listing else files.weight_names(folder)


def _cached_listing(name: str, folder: Path) -> dict[str, int]:
    """The size of each file in the snapshot's commit. Empty if the client that filled the cache kept no listing."""
    try:
        return {file.path: file.size for file in get_cached_repo_tree(name, revision=folder.name)}
    except errors.CachedRepoTreeNotFoundError:
        return {}


def _has_all_weights(folder: Path) -> bool:
    if files.is_lone_adapter(files.file_names(folder)):
        return (folder / files.ADAPTER_WEIGHTS).exists()
    return all(path.exists() for path in files.weight_files(folder))


def _can_start_from(folder: Path) -> bool:
    names = files.file_names(folder)
    return files.is_lone_adapter(names) or (files.CONFIG in names and files.has_tokenizer(names))


def _lacking_settings(name: str, folder: Path) -> list[str]:
    """The files that decide a model's replies, that its commit has or may have, and that the cache lacks."""
    if listing := _cached_listing(name, folder):
        expected = set(filter(SETTINGS_FILE.fullmatch, listing))
    else:  # the cache marks a file that a client asked for in vain
        expected = {file for file in USUAL_FILES if not try_to_load_from_cache(name, file, revision=folder.name)}
    return sorted(file for file in expected if not (folder / file).exists())


def _is_complete(name: str, folder: Path) -> bool:
    if listing := _cached_listing(name, folder):
        return all((folder / file).exists() for file in [*_small_files(listing), *_weight_shards(folder, listing)])
    # With no listing, trust a snapshot that has every usual file. For any other, a download fetches the listing.
    names = files.file_names(folder)
    usual = set(USUAL_FILES)
    if files.ADAPTER_CONFIG in names:
        usual.add(files.ADAPTER_WEIGHTS)
    if not (usual <= names and _has_all_weights(folder) and _can_start_from(folder)):
        return False
    has_template_file = any(file.startswith("chat_template.") for file in names)
    return has_template_file or "chat_template" in files.read_json(folder / "tokenizer_config.json")


def _cached_gguf(name: str, tag: str | None, folder: Path) -> Path | None:
    present = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    listing = _cached_listing(name, folder)
    parts = find_parts(listing or present, tag, default=USUAL_TAG) if tag or has_only_gguf(listing) else None
    return folder / parts[0] if parts and present.issuperset(parts) else None


def _fetch_small_files(name: str, tag: str | None, revision: str | None) -> Found:
    # Asked first because `snapshot_download` hides some of the Hub's errors, and would wait for ever.
    listing = {file.rfilename for file in model_info(name, revision=revision, timeout=TIMEOUT_SECONDS).siblings or ()}
    if tag or has_only_gguf(listing):
        parts = choose_parts(name, listing, tag, default=USUAL_TAG)
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=[]))  # this fetches only the listing
        folder.mkdir(parents=True, exist_ok=True)
        return Found(folder / parts[0], _download_of(name, revision, folder, parts))
    files.check_file_names(name, {file for file in listing if "/" not in file or file.endswith(".gguf")})
    patterns = [glob.escape(file) for file in _small_files(listing)]
    folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    download = _download_of(name, revision, folder, _weight_shards(folder, listing))
    if download and files.WEIGHTS not in listing:
        files.check_shards(name, folder, listing)
    return Found(folder, download)


def _download_of(name: str, revision: str | None, folder: Path, weights: list[str]) -> Download | None:
    if not (missing := [file for file in weights if not (folder / file).exists()]):
        return None
    sizes = _cached_listing(name, folder)
    return Download(name, revision, folder, missing, sum(sizes.get(file, 0) for file in weights))


def _check_disk_space(name: str, folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise StartupError(
            f"downloading {name} needs {format_size(needed)} of disk, but {constants.HF_HUB_CACHE} has "
            f"{format_size(free)} free: make room, or set HF_HUB_CACHE to a folder on a larger disk"
        )


def _progress_bar(file: str, progress: Progress) -> Any:
    """A tqdm class that reports to `progress` and prints nothing."""

    class Reporter(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            progress(f"Downloading {file}", int(self.n), int(self.total or 0))

    return Reporter


def _explain(error: BaseException, name: str, revision: str | None) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # the client reports a failed request as a file that is not in the cache
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"model {name!r} is not fully downloaded, and HF_HUB_OFFLINE is set"
    if not isinstance(error, errors.HfHubHTTPError):
        return f"cannot download {name!r}: {first_line(error)}"
    status, page = error.response.status_code, f"{constants.ENDPOINT}/{name}"
    if isinstance(error, errors.GatedRepoError):
        if status == 401:
            return f"model {name!r} is gated: accept its licence at {page}, and set HF_TOKEN to that account's token"
        return f"model {name!r} is gated, and your token's account has no access yet: accept its licence at {page}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"model {name!r} has no revision {revision or 'main'!r}: expected a branch, a tag or a commit hash"
    # To a caller with no token, the Hub answers 401 for both a missing repository and a private one.
    if status == 404 or (status == 401 and "Invalid credentials" not in (error.server_message or "")):
        # A mirror may give a bare 404 for a wrong revision too.
        suspects = f"the name and the revision {revision!r}" if revision and status == 404 else "the name"
        return f"model {name!r} was not found on Hugging Face: check {suspects}, or set HF_TOKEN if it is private"
    if status in (401, 403):
        return f"Hugging Face refused access to {name!r}; check HF_TOKEN: {error.server_message or first_line(error)}"
    return f"cannot download {name!r}: {first_line(error)}"
