"""Everything that leans on how transformers is built inside, bar the attention hook in `packed`."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.cache_utils import DynamicLayer

ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")
STATIC_ROPES = ("default", "linear", "llama3", "yarn")


class LlamaLayer(NamedTuple):
    first_gain: torch.Tensor
    qkv: list[Any]
    head_gains: list[torch.Tensor]  # for queries and keys, if it norms them
    output: Any
    second_gain: torch.Tensor
    gate_and_up: list[Any]
    down: Any


class LlamaParts(NamedTuple):
    layers: list[LlamaLayer]
    last_gain: torch.Tensor
    head: Any
    frequencies: torch.Tensor
    rope_scale: float


def llama_obstacle(config: Any) -> str | None:
    """Why our own Llama-like forward passes would get this model wrong, if they would."""
    if config.model_type not in LLAMA_LIKE or config.hidden_act != "silu":
        return f"the fused kernels cover {', '.join(LLAMA_LIKE)} with SiLU, not this {config.model_type}"
    if getattr(config, "quantization_config", None):
        return "the checkpoint is already quantised"
    if config.rope_parameters["rope_type"] not in STATIC_ROPES:
        return f"{config.rope_parameters['rope_type']} RoPE depends on the sequence's length"
    return None


def llama_parts(model: Any) -> LlamaParts:
    layers = []
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
        gains = [attention.q_norm.weight, attention.k_norm.weight] if hasattr(attention, "q_norm") else []
        first, second = layer.input_layernorm.weight, layer.post_attention_layernorm.weight
        layers.append(
            LlamaLayer(first, qkv, gains, attention.o_proj, second, [mlp.gate_proj, mlp.up_proj], mlp.down_proj)
        )
    rotary = model.model.rotary_emb
    return LlamaParts(layers, model.model.norm.weight, model.lm_head, rotary.inv_freq.float(), rotary.attention_scaling)


def windows(config: Any) -> list[int | None]:
    """Of a Llama-like model's layers."""
    # Some Llama configs carry a window from the model that they were converted from. Llama has none.
    window = None if config.model_type == "llama" else config.sliding_window
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _skeleton(config: Any) -> Any:
    """A Llama-like model without weights."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.float32)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return model.eval()


def rotary_frequencies(config: Any) -> tuple[NDArray[np.float32], float]:
    """A Llama-like model's RoPE frequencies, and the factor on their cosines and sines."""
    rotary = _skeleton(config).model.rotary_emb
    return rotary.inv_freq.numpy(), float(rotary.attention_scaling)


def layerwise_logits(config: Any, tensor: Callable[[str], torch.Tensor], tokens: Sequence[int]) -> NDArray[np.float32]:
    """The stock float32 forward of a Llama-like model, with only one module's weights in memory at a time."""

    def hold_weights_briefly(module: torch.nn.Module, prefix: str) -> None:
        empty = dict(module.named_parameters(recurse=False))

        def fill(*_: object) -> None:
            for name in empty:
                setattr(module, name, torch.nn.Parameter(tensor(f"{prefix}.{name}"), requires_grad=False))

        def drop(*_: object) -> None:
            for name, parameter in empty.items():
                setattr(module, name, parameter)

        module.register_forward_pre_hook(fill)
        module.register_forward_hook(drop)

    model = _skeleton(config)
    for prefix, module in model.named_modules():
        hold_weights_briefly(module, prefix)
    with torch.no_grad():
        logits: NDArray[np.float32] = model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
    return logits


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
def rope_reaching(modules: Sequence[torch.nn.Module], position: int) -> Iterator[None]:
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


def slides(config: Any) -> bool:
    """Whether any layer attends through a sliding window."""
    text = config.get_text_config()
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"]
    return bool(getattr(text, "sliding_window", None)) and "sliding_attention" in kinds


def swap_attention(model: Any, name: str) -> str:
    """Use the attention function registered as `name`, and return the name of the one used so far."""
    previous: str = model.config._attn_implementation
    model.set_attn_implementation(name)
    return previous


class StockCache:
    """One sequence's transformers cache, which can go back to an earlier length."""

    def __init__(self, config: Any) -> None:
        self.cache: Any = DynamicCache(config=config)
        self.length = 0
        if not other_layer_kinds(config):
            # A sliding layer forgets, and then cannot be cropped. A full one serves, as the mask holds the window.
            self.cache.layers = [DynamicLayer() if _only_slides(layer) else layer for layer in self.cache.layers]
        self._marks: list[tuple[int, dict[int, Any]]] = []

    @property
    def croppable(self) -> bool:
        return not self._stateful_layers()

    def mark(self) -> None:
        """Remember the layers that cannot be cropped, as they are now. The last two marks are kept."""
        self._marks = [*self._marks[-1:], (self.length, copy.deepcopy(self._stateful_layers()))]

    def rewind(self, length: int) -> int:
        """Go back to `length` tokens, or to the mark before it. A result of 0 means that this cache is of no use."""
        if length >= self.length:
            return self.length
        saved: dict[int, Any] = {}
        if not self.croppable:
            self._marks = [mark for mark in self._marks if mark[0] <= length]
            if not self._marks:
                return 0
            length, saved = self._marks[-1]
        for index, layer in enumerate(self.cache.layers):
            if index in saved:
                self.cache.layers[index] = copy.deepcopy(saved[index])
            else:
                layer.crop(length - self.length)
        self.length = length
        return length

    def copy(self, length: int) -> "StockCache":
        """A cache of at most the first `length` tokens, which can be extended without changing this one."""
        twin = copy.deepcopy(self)
        twin.rewind(length)
        return twin

    def size(self) -> int:
        """Bytes held."""
        marked = [layer for _, layers in self._marks for layer in layers.values()]
        return _tensor_bytes([vars(layer) for layer in (*self.cache.layers, *marked)])

    def _stateful_layers(self) -> dict[int, Any]:
        return {index: layer for index, layer in enumerate(self.cache.layers) if type(layer) is not DynamicLayer}


def _only_slides(layer: object) -> bool:
    return type(layer).__name__ == "DynamicSlidingWindowLayer"


def _tensor_bytes(value: object) -> int:
    if isinstance(value, torch.Tensor):
        return value.nbytes
    if isinstance(value, dict):
        value = list(value.values())
    return sum(map(_tensor_bytes, value)) if isinstance(value, list | tuple) else 0
