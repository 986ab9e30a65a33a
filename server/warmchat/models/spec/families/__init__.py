"""One module for each model family, named after its `model_type`. Its `describe` turns a config into a `ModelSpec`."""

import importlib
import pkgutil
from typing import Any

from warmchat.errors import Unsuitable, first_line
from warmchat.models.spec.model import ModelSpec


def family_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]


def model_spec(config: Any) -> ModelSpec:
    """Describe the text model that has this transformers config. Raises `Unsuitable` if a spec cannot."""
    if config.model_type not in family_names():
        raise Unsuitable(f"the fused kernels cover {', '.join(family_names())}, not this {config.model_type}")
    family = importlib.import_module(f"{__name__}.{config.model_type}")
    try:
        spec: ModelSpec = family.describe(config)
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        raise Unsuitable(f"its config lacks a field or has a bad one: {first_line(error)}") from error
    return spec


def optional_spec(config: Any) -> ModelSpec | None:
    try:
        return model_spec(config)
    except Unsuitable:
        return None
