"""One module for each model family, named after its `model_type`. Its `describe` turns a config into a `ModelSpec`."""

import importlib
import pkgutil
from typing import Any

from warmchat.errors import Unsuitable
from warmchat.models.spec import ModelSpec


def family_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]


def model_spec(config: Any) -> ModelSpec:
    """Describe the text model that has this transformers config. Raises `Unsuitable` if a spec cannot."""
    if config.model_type not in family_names():
        raise Unsuitable(f"the fused kernels cover {', '.join(family_names())}, not this {config.model_type}")
    spec: ModelSpec = importlib.import_module(f"{__name__}.{config.model_type}").describe(config)
    return spec


def optional_spec(config: Any) -> ModelSpec | None:
    try:
        return model_spec(config)
    except Unsuitable:
        return None
