"""What the packed and stock runners must know of transformers' internals: RoPE modules, layer types and attention."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """The RoPE parameters of each kind of layer."""
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return [parameters] if "rope_type" in parameters else [kind for kind in parameters.values() if kind]


def long_rope_limit(config: Any) -> int | None:
    """The length past which a LongRoPE model encodes every position differently."""
    limits = (
        rope["original_max_position_embeddings"] for rope in rope_settings(config) if rope["rope_type"] == "longrope"
    )
    return next(limits, None)


def rotary_modules(model: Any) -> list[torch.nn.Module]:
    return [module for module in model.modules() if hasattr(module, "rope_type")]


@contextmanager
def force_long_rope(modules: Sequence[torch.nn.Module], position: int) -> Iterator[None]:
    """Encode as if the batch also held `position`, so that an early chunk of a long prompt gets the long factors."""

    def append(_module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        positions = kwargs.pop("position_ids") if "position_ids" in kwargs else args[1]
        return (args[0], torch.nn.functional.pad(positions, (0, 1), value=position), *args[2:]), kwargs

    def strip(_module: object, _args: object, tables: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        return tuple(table[:, :-1] for table in tables)

    hooks = [module.register_forward_pre_hook(append, with_kwargs=True) for module in modules]
    hooks += [module.register_forward_hook(strip) for module in modules]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def other_layer_kinds(config: Any) -> set[str]:
    """The kinds of layer that are not plain attention, such as convolutions."""
    text = config.get_text_config()
    return set(getattr(text, "layer_types", None) or ()) - ATTENTION_LAYERS


def has_sliding_window(config: Any) -> bool:
    """Whether any layer attends through a sliding window."""
    text = config.get_text_config()
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"]
    return bool(getattr(text, "sliding_window", None)) and "sliding_attention" in kinds


def swap_attention(model: Any, name: str) -> str:
    """Use the attention function registered as `name`, and return the name of the one used so far."""
    previous: str = model.config._attn_implementation
    model.set_attn_implementation(name)
    return previous


def skip_padding_warning(model: Any) -> None:
    """GPT-2 and others look for their padding token among the inputs, which waits for the device."""
    for module in model.modules():
        if hasattr(module, "warn_if_padding_and_no_attention_mask"):
            module.warn_if_padding_and_no_attention_mask = lambda *_: None
