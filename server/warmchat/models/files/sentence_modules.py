"""Reads the steps that a sentence-transformers model lists in its modules.json.

That library is not used, as it brings SciPy and scikit-learn, which Numba and transformers then import at every start.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warmchat.errors import StartupError, first_line
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.files import folder as files

MODULES = "modules.json"
# Older files have a flag for each mode. Their vectors are joined in this order.
POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


@dataclass(frozen=True)
class SentenceModules:
    max_tokens: int | None
    lower_case: bool
    pooling: list[str]
    pools_prompt: bool
    after_pooling: list[Path | None]  # the folder of a dense layer, or None to normalise
    prompts: dict[str, str]
    default_prompt: str


def is_embedding_model(checkpoint: Checkpoint) -> bool:
    return any((folder / MODULES).is_file() for folder in checkpoint.folders)


def read_modules(checkpoint: Checkpoint) -> SentenceModules:
    try:
        return _read(checkpoint.folder)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise StartupError(f"cannot use the {MODULES} of {checkpoint.name}: {first_line(error)}") from error


def _read(folder: Path) -> SentenceModules:
    listed = json.loads((folder / MODULES).read_bytes())
    kinds = [module["type"].rpartition(".")[2] for module in listed]
    if kinds[:2] != ["Transformer", "Pooling"] or not {"Dense", "Normalize"}.issuperset(kinds[2:]):
        raise ValueError(f"expected Transformer, Pooling, and any of Dense and Normalize, got {kinds!a:.200}")
    if listed[0]["path"] or any(Path(module["path"]).name != module["path"] for module in listed):
        raise ValueError("expected the transformer in the model's own folder, and each other module in one below it")
    folders = [folder / module["path"] for module in listed]
    if not (pooling := files.read_json(folders[1] / files.CONFIG)):
        raise ValueError(f"there is no {folders[1].name}/{files.CONFIG}")
    transformer = files.read_json(folder / "sentence_bert_config.json")
    model = files.read_json(folder / "config_sentence_transformers.json")
    prompts = {name: text or "" for name, text in (model.get("prompts") or {}).items()}
    return SentenceModules(
        max_tokens=transformer.get("max_seq_length"),
        lower_case=transformer.get("do_lower_case", False),
        pooling=_pooling_modes(pooling),
        pools_prompt=pooling.get("include_prompt", True),
        after_pooling=[each if kind == "Dense" else None for kind, each in zip(kinds[2:], folders[2:], strict=True)],
        prompts=prompts,
        default_prompt=prompts.get(model.get("default_prompt_name") or "", ""),
    )


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    named = config.get("pooling_mode") or [mode for mode, flag in POOLING_FLAGS.items() if config.get(flag)] or "mean"
    modes = [named] if isinstance(named, str) else list(named)
    if unknown := set(modes) - POOLING_FLAGS.keys():
        raise ValueError(f"the pooling mode {min(unknown)!a:.40} is not known")
    return modes
