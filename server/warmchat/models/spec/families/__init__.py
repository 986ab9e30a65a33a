"""One module for each model family, named after its `model_type`.

A module's `describe` turns a config into a `ModelSpec`, and its `QUIRKS` maps a `model_type` to its `Quirks`.
It may have either or both.
"""

import importlib
import pkgutil
from types import ModuleType
from typing import Any

import torch

from warmchat.errors import Unsuitable, first_line
from warmchat.models.spec.model import ModelSpec
from warmchat.models.spec.quirks import Quirks


def _families() -> dict[str, ModuleType]:
    names = (module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))
    return {name: importlib.import_module(f"{__name__}.{name}") for name in names}


def family_names() -> list[str]:
    """The families that have a `ModelSpec`."""
    return [name for name, family in _families().items() if hasattr(family, "describe")]


def quirks_of(model_type: str) -> Quirks:
    tables = (getattr(family, "QUIRKS", {}) for family in _families().values())
    return next((table[model_type] for table in tables if model_type in table), Quirks())


def model_spec(config: Any) -> ModelSpec:
    """Describe the text model that has this transformers config. Raises `Unsuitable` if a spec cannot."""
    if config.model_type not in family_names():
        raise Unsuitable(f"the fused kernels cover {len(family_names())} families, but not this {config.model_type}")
    try:
        with torch.device("cpu"):  # RoPE's frequencies are computed, even while a model is built on the meta device
            spec: ModelSpec = _families()[config.model_type].describe(config)
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        raise Unsuitable(f"its config lacks a field or has a bad one: {first_line(error)}") from error
    return spec


def optional_spec(config: Any) -> ModelSpec | None:
    try:
        return model_spec(config)
    except Unsuitable:
        return None
