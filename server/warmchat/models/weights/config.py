"""A model's config, and the text model in it. Where an image model wraps a text model, runners see only the latter."""

import copy
import re
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

from transformers import AutoModelForSeq2SeqLM

from warmchat.errors import StartupError, first_line
from warmchat.models.reference.skeleton import Skeleton, build_skeleton
from warmchat.models.reference.text_only import causal_lm_class
from warmchat.models.spec.families import quirks_of
from warmchat.models.weights.prequantised.layouts import plain_name

HEAD = "lm_head.weight"
# transformers has moved the text model about, and checkpoints and adapters exist with each of these prefixes.
HEAD_PREFIX = re.compile(r"^(model\.)?language_model\.lm_head\.")
TEXT_PREFIX = re.compile(r"^(model\.text_model|(model\.)?language_model(\.model)?)\.")
# Qwen3.5 also has `mtp`, a layer that `draft_heads/` reads.
OTHER_PARTS = re.compile(
    r"(model\.)?((vision|audio)_\w+|embed_(vision|audio)|multi_modal_projector|connector|visual|mtp)\."
)


class ModelConfig:
    """It leaves out any adapter, and needs no weight files. `stored_names` lists the tensors that are known so far."""

    def __init__(self, name: str, whole: Any, stored_names: Callable[[], Collection[str]] = tuple) -> None:
        self.name, self.whole, self._stored_names = name, whole, stored_names
        self.quirks = quirks_of(whole.model_type)

    @cached_property
    def text(self) -> Any:
        """The text model's config, with the settings that only a wrapper's config holds."""
        if not self.quirks.wraps_text_model:
            return self.whole
        text = copy.deepcopy(self.whole.text_config)
        # Mistral 3's outer config ties the head by default, even where the checkpoint has a head of its own.
        has_own_head = any(self.text_name(plain_name(key) or key) == HEAD for key in self._stored_names())
        is_tied = getattr(self.whole, "tie_word_embeddings", getattr(text, "tie_word_embeddings", False))
        text.tie_word_embeddings = bool(is_tied) and not has_own_head
        text.dtype = self.whole.dtype or text.dtype
        for setting in ("eos_token_id", "quantization_config"):
            if (value := getattr(self.whole, setting, None)) is not None:
                setattr(text, setting, value)
        return text

    @property
    def quantization_config(self) -> Any:
        return getattr(self.text, "quantization_config", None)

    @cached_property
    def skeleton(self) -> Skeleton:
        """The text model's parameters."""
        config = self.text
        auto_class: Any = AutoModelForSeq2SeqLM if config.is_encoder_decoder else causal_lm_class(config)
        try:
            return build_skeleton(auto_class, config, self.text_name)
        except Exception as error:  # a family's code can fail in any way on a config that it was not written for
            raise StartupError(f"cannot load {self.name}: {first_line(error)}") from error

    def text_name(self, name: str) -> str | None:
        """The name of a tensor or module in the text-only model, or None for another part, such as a tower."""
        for stored, own in self.quirks.stored_names:
            name = name.replace(stored, own)
        if (prefix := self.quirks.stored_prefix) and name.startswith(prefix):
            return f"model.{name.removeprefix(prefix)}"
        if not self.quirks.wraps_text_model:
            return name
        if OTHER_PARTS.match(name):
            return None
        return TEXT_PREFIX.sub("model.", HEAD_PREFIX.sub("lm_head.", name))
