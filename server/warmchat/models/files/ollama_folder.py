"""Finds a model in Ollama's folder, where a manifest for each name lists the blobs that make the model."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from warmchat.errors import StartupError
from warmchat.model_names import OLLAMA_PREFIX
from warmchat.models.files.folder import read_json

FOLDER_VARIABLE = "OLLAMA_MODELS"
USER_FOLDER = "~/.ollama/models"
# Those of the Linux service: from Ollama's own installer, and from distributions' packages.
SERVICE_FOLDERS = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama")
DEFAULT_HOST, DEFAULT_NAMESPACE, DEFAULT_TAG = "registry.ollama.ai", "library", "latest"
NAME = re.compile(
    r"(?:(?:(?:https?://)?(?P<host>\w[\w.:-]*)/)?(?P<namespace>\w[\w-]*)/)?(?P<model>\w[\w.-]*)(?::(?P<tag>\w[\w.-]*))?",
    re.ASCII,
)
DIGEST = re.compile(r"sha256[:-](?P<hash>[0-9a-fA-F]{64})")
LAYER_TYPE = "application/vnd.ollama.image."
LISTED_NAMES = 8  # in an error


@dataclass(frozen=True)
class Manifest:
    layers: dict[str, list[Path]]  # the blobs of each kind, such as `model`, `projector` or `params`
    config: Path | None

    def blob(self, kind: str) -> Path | None:
        """The last of its kind, which is the one that Ollama uses."""
        return self.layers[kind][-1] if kind in self.layers else None


def ollama_names() -> Iterator[str]:
    """Every model in Ollama's folders, as `--model` takes it."""
    for folder in _folders():
        for host, namespace, model, tag in _manifests(folder):
            place = f"{host}/{namespace}/".removeprefix(f"{DEFAULT_HOST}/")
            yield f"{OLLAMA_PREFIX}{'' if place == f'{DEFAULT_NAMESPACE}/' else place}{model}:{tag}"


def find_manifest(name: str) -> Manifest:
    """As in Ollama, a name is `[[HOST/]NAMESPACE/]MODEL[:TAG]`, in any letter case."""
    if not (given := NAME.fullmatch(own_name := name.removeprefix(OLLAMA_PREFIX))):
        raise StartupError(f"model {name!r} is not a name of Ollama's, such as {OLLAMA_PREFIX}gemma3:4b")
    host, namespace = given["host"] or DEFAULT_HOST, given["namespace"] or DEFAULT_NAMESPACE
    wanted = "/".join((host, namespace, given["model"], given["tag"] or DEFAULT_TAG)).lower()
    for folder in _folders():
        for parts in _manifests(folder):
            if "/".join(parts).lower() == wanted:
                return _read_manifest(folder, parts)
    raise StartupError(f"model {name!r} {_why_missing(own_name, given['model'])}")


def _folders() -> list[Path]:
    given = os.environ.get(FOLDER_VARIABLE, "").strip().strip("\"'")
    return [Path(folder).expanduser() for folder in ([given] if given else [USER_FOLDER, *SERVICE_FOLDERS])]


def _manifests(folder: Path) -> list[tuple[str, ...]]:
    """The host, namespace, model and tag of each. A folder that cannot be read has none."""
    with suppress(OSError):
        paths = (path for path in sorted(folder.glob("manifests/*/*/*/*")) if path.is_file())
        return [path.parts[-4:] for path in paths if not path.name.startswith(".")]
    return []


def _why_missing(own_name: str, model: str) -> str:
    for folder in _folders():
        try:
            next((folder / "manifests").iterdir(), None)
        except PermissionError:
            return f"may be in {folder}, which this user cannot read: join the group that owns it, usually ollama"
        except OSError:
            continue
    if not (names := list(ollama_names())):
        places = " or ".join(map(str, _folders()[:2]))
        return f"was not found, as Ollama has no models in {places}: set {FOLDER_VARIABLE} to its folder"
    names.sort(key=lambda name: model.lower() not in name.lower())
    listed = ", ".join(map(repr, names[:LISTED_NAMES])) + (" and more" if len(names) > LISTED_NAMES else "")
    return f"is not in Ollama's folder: run ollama pull {own_name}, or choose from {listed}"


def _read_manifest(folder: Path, parts: tuple[str, ...]) -> Manifest:
    content = read_json(path := folder.joinpath("manifests", *parts))

    def blob(digest: str) -> Path:
        if not (match := DIGEST.fullmatch(digest)):  # anything else could name a file outside the folder
            raise ValueError(digest)
        return folder / "blobs" / f"sha256-{match['hash']}"

    layers = defaultdict(list)
    try:
        for layer in content["layers"] or ():
            layers[layer["mediaType"].removeprefix(LAYER_TYPE)].append(blob(layer["digest"]))
        config = blob(digest) if (digest := (content.get("config") or {}).get("digest")) else None
    except (AttributeError, LookupError, TypeError, ValueError):
        raise StartupError(f"cannot read {path}: expected layers, each with a mediaType and a SHA-256 digest") from None
    return Manifest(dict(layers), config)
