"""Opens a model of Ollama's with what its Modelfile set: parameters, a system prompt and opening messages."""

import json
import logging
from functools import cached_property
from pathlib import Path
from typing import Any

from gguf import TokenType

from warmchat.errors import StartupError, first_line
from warmchat.model_names import OLLAMA_PREFIX
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.files.folder import NATIVE_OPTIONS, read_json
from warmchat.models.files.gguf import GgufContainer, open_model
from warmchat.models.files.ollama_folder import Manifest, find_manifest
from warmchat.models.tokenizer.token_table import read_token_table
from warmchat.models.weights.gguf.file import GgufFile

log = logging.getLogger(__name__)

OPTION_NAMES = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")},
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "penalty_last_n",
    "num_predict": "max_tokens",
    "seed": "seed",
}
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
PENALTY_WINDOW = 64  # Ollama's default, with which a model's penalties were chosen
# These say how Ollama loads a model, or belong to a sampler that another parameter switches on.
IGNORED = (
    *("num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep", "num_gqa", "draft_num_predict", "numa"),
    *("low_vram", "f16_kv", "use_mmap", "use_mlock", "penalize_newline", "mirostat_tau", "mirostat_eta"),
)
SWITCHED_OFF = {"typical_p": (0, 1), "tfs_z": (0, 1), "mirostat": (0,), "seed": (-1,), "num_predict": (0, -1, -2)}
BARE_TEMPLATE = "{{.Prompt}}"  # a base model's, without its spaces


class OllamaContainer(GgufContainer):
    def __init__(self, name: str, file: GgufFile, projector: Path | None, manifest: Manifest) -> None:
        super().__init__(name, file, projector)
        self._manifest = manifest

    @property
    def default_context(self) -> int | None:
        context = self._parameters.get("num_ctx")
        return context if type(context) is int and context > 0 else None

    @property
    def preamble(self) -> list[dict[str, str]]:
        system = [{"role": "system", "content": text}] if (text := self._text("system")) else []
        try:
            given = json.loads(self._text("messages") or "[]")
            return system + [{"role": str(each["role"]), "content": str(each["content"])} for each in given]
        except (LookupError, TypeError, ValueError):
            path = self._manifest.blob("messages")
            raise StartupError(f"cannot read {path}: expected messages, each with a role and a content") from None

    @property
    def is_chat_model(self) -> bool:
        """Ollama renders a chat with a Go template, or with code that the model's config names."""
        template = "".join((self._text("template") or self._text("prompt")).split())
        has_renderer = self._manifest.config and read_json(self._manifest.config).get("renderer")
        return bool(has_renderer) or template not in ("", BARE_TEMPLATE)

    def generation_config(self) -> dict[str, Any]:
        """A stop string that is a control token becomes an end token, as such tokens are not part of a reply's text."""
        settings, table = super().generation_config(), read_token_table(self.file)
        controls = {text: token for token, text in enumerate(table.tokens) if table.types[token] == TokenType.CONTROL}
        given = self._parameters.get("stop") or []
        stops = [str(stop) for stop in (given if isinstance(given, list) else [given]) if stop]
        ends = {*settings["eos_token_id"], *(controls[stop] for stop in stops if stop in controls)}
        options = self._options() | {"stop": [stop for stop in stops if stop not in controls] or None}
        return settings | {"eos_token_id": sorted(ends), NATIVE_OPTIONS: options}

    def _options(self) -> dict[str, Any]:
        options = {}
        for name, value in self._parameters.items():
            if name in (*IGNORED, "stop", "num_ctx") or value in SWITCHED_OFF.get(name, ()):
                continue
            if name in OPTION_NAMES:
                options[OPTION_NAMES[name]] = value
            else:
                log.warning("Ignoring the parameter %.40r of %s, as the server has no such sampler", name, self._name)
        if any(name in options for name in PENALTIES):
            options.setdefault("penalty_last_n", PENALTY_WINDOW)
        return options

    @cached_property
    def _parameters(self) -> dict[str, Any]:
        return read_json(path) if (path := self._manifest.blob("params")) else {}

    def _text(self, kind: str) -> str:
        try:
            return path.read_bytes().decode() if (path := self._manifest.blob(kind)) else ""
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read the {kind} layer of {self._name}: {first_line(error)}") from error


def open_ollama(name: str, cache_dir: Path | None) -> Checkpoint:
    manifest = find_manifest(name)
    _check_layers(name, manifest)
    parts = manifest.layers["model"]
    file, projector = open_model(name, parts, lambda: manifest.blob("projector"))
    return Checkpoint(name, parts[0].parent, None, cache_dir, OllamaContainer(name, file, projector, manifest))


def _check_layers(name: str, manifest: Manifest) -> None:
    if "tensor" in manifest.layers:
        raise StartupError(
            f"model {name!r} is stored for Ollama's MLX engine, not as a GGUF: pull a tag such as q4_K_M"
        )
    if "model" not in manifest.layers:
        raise StartupError(f"model {name!r} has no weights on this machine, as it runs in Ollama's cloud")
    if "adapter" in manifest.layers:
        raise StartupError(
            f"model {name!r} has a LoRA adapter, which cannot be merged into a GGUF: "
            "give the PEFT adapter that it was made from, or merge it with llama.cpp's llama-export-lora"
        )
    if missing := [blob for blobs in manifest.layers.values() for blob in blobs if not blob.is_file()]:
        raise StartupError(f"model {name!r} lacks {missing[0]}: run ollama pull {name.removeprefix(OLLAMA_PREFIX)}")
