"""The adapter_config.json of a PEFT adapter: its base model, its scales, and whether it can be merged."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveInt, ValidationError

from warmchat.errors import StartupError
from warmchat.models.files.folder import ADAPTER_CONFIG, SOFT_PROMPT_TYPES, read_json

UNMERGEABLE_SETTINGS = {
    "alora_invocation_tokens": "applies the adapter to only some tokens",
    "arrow_config": "routes each token among several adapters",
    "kasa_config": "changes the base weights",
    "layer_replication": "adds layers to the model",
    "target_parameters": "adapts parameters that are not linear layers",
    "use_bdlora": "stores block-diagonal factors",
    "use_qalora": "pools the inputs of a quantised base",
}
# These subtract the adapter's starting value from the base, so the saved factors do not fit the original weights.
BASE_CHANGING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class LoraConfig(BaseModel):
    """The settings that affect the merged weights, with PEFT's defaults."""

    base_model_name_or_path: str = ""
    revision: str | None = None  # of the base model
    r: PositiveInt = 8
    lora_alpha: float = 8
    rank_pattern: dict[re.Pattern[str], PositiveInt] = {}
    alpha_pattern: dict[re.Pattern[str], float] = {}
    use_rslora: bool = False
    use_dora: bool = False
    modules_to_save: list[str] = []
    ensure_weight_tying: bool = False
    trainable_token_indices: list[int] | dict[str, list[int]] = []

    def rank(self, module: str) -> int:
        return int(_for_module(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _for_module(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def trained_tokens(self, module: str) -> list[int]:
        indices = self.trainable_token_indices
        if isinstance(indices, list):
            return indices
        return next((tokens for suffix, tokens in indices.items() if module.endswith(suffix)), [])

    def trains_a_copy_of(self, module: str) -> bool:
        """Whether the module was replaced by a trained copy, which breaks any tie between its weights and others."""
        return module.endswith(tuple(self.modules_to_save)) and not self.ensure_weight_tying


def _for_module(values: dict[re.Pattern[str], Any], module: str, default: float) -> float:
    """The value of the first pattern that matches the module's name, or the part of it after any dot."""
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", module))]
    matches = (value for pattern, value in values.items() if any(pattern.fullmatch(module, at) for at in starts))
    return next(matches, default)


@contextmanager
def adapter_errors(name: str) -> Iterator[None]:
    """Report a ValueError as the reason why the adapter of the model `name` cannot be merged."""
    try:
        yield
    except ValueError as error:
        raise StartupError(f"cannot merge the adapter of {name}: {error}") from error


def read_lora_config(folder: Path) -> LoraConfig:
    """Raises ValueError, with the reason, for an adapter that cannot be merged."""
    settings = {name: value for name, value in read_json(folder / ADAPTER_CONFIG).items() if value is not None}
    if (kind := settings.get("peft_type")) in SOFT_PROMPT_TYPES:
        raise ValueError(f"it is a {kind} adapter, so give its base as --model and the adapter as --soft-prompt")
    if kind != "LORA":
        raise ValueError(f"expected the peft_type LORA, got {kind}")
    for setting, effect in UNMERGEABLE_SETTINGS.items():
        if settings.get(setting):
            raise ValueError(f"its {setting} {effect}")
    if (init := str(settings.get("init_lora_weights")).lower()).startswith(BASE_CHANGING_INITS):
        raise ValueError(f"its init_lora_weights, {init}, changes the base weights: save a merged model with PEFT")
    try:
        return LoraConfig.model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"its {ADAPTER_CONFIG} has a bad {first['loc'][0]}: {first['msg']}") from None
