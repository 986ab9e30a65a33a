"""Reads a PEFT LoRA adapter's tensors, and merges them into the base model's, one tensor at a time.

The merged model computes what PEFT computes with the adapter attached, as in training. So an adapter on only one of a
tied embedding table and head unties them, where PEFT's own merge would change both.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from warmchat.errors import first_line
from warmchat.models.files.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from warmchat.models.reference.skeleton import Skeleton
from warmchat.models.weights.config import ModelConfig
from warmchat.models.weights.lora_config import LoraConfig, adapter_errors, read_lora_config

# A key is a module's name, and then one of these parts. Some trainers leave the adapter's name, "default", in it.
KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\.(?P<part>"
    r"lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector(?:\.weight)?"
    r"|token_adapter\.trainable_tokens_delta"
    r"|(?:(?:token_adapter\.)?base_layer\.|original_module\.|modules_to_save\.)?[^.]+)"
)
FACTOR_PARTS = (("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B"))


@dataclass
class Patch:
    """What the adapter does to one parameter. The fields apply in order."""

    saved_base: torch.Tensor | None = None  # the base's own value, saved because it was resized or trained
    saved_copy: torch.Tensor | None = None  # from modules_to_save; unlike `saved_base`, not seen through a tie
    token_rows: tuple[list[int], torch.Tensor] | None = None
    factors: tuple[torch.Tensor, torch.Tensor] | None = None  # their product is added; the scale is already in them
    magnitude: torch.Tensor | None = None  # DoRA's norm for each output, shaped to broadcast over the inputs
    offset: torch.Tensor | None = None  # added to a bias

    @property
    def replacement(self) -> torch.Tensor | None:
        return self.saved_base if self.saved_copy is None else self.saved_copy

    def apply(self, read_base: Callable[[], torch.Tensor]) -> torch.Tensor:
        """The merged parameter. `read_base` must give a float32 tensor that may be changed in place."""
        saved = self.replacement
        value = read_base() if saved is None else saved.to(torch.float32, copy=True)
        if self.token_rows is not None:
            tokens, rows = self.token_rows
            value[tokens] = rows.float()
        if self.factors is not None:
            value.addmm_(*self.factors)
        if self.magnitude is not None:
            inputs = self.magnitude.shape.index(1)
            value *= self.magnitude / torch.linalg.vector_norm(value, dim=inputs, keepdim=True)
        if self.offset is not None:
            value += self.offset
        return value


@dataclass(frozen=True)
class Lora:
    patches: dict[str, Patch]  # by the base model's parameter names
    vocab_size: int  # larger than the base's if the adapter added tokens
    unties_head: bool

    def adapt(self, base_config: Any) -> Any:
        """The merged model's config."""
        config = copy.deepcopy(base_config)
        config.get_text_config().vocab_size = self.vocab_size
        if self.unties_head:
            config.tie_word_embeddings = False
        return config


def load_lora(folder: Path, base: ModelConfig) -> Lora:
    """Raises `StartupError` unless every tensor has a place in the base model."""
    with adapter_errors(base.name):
        if base.quantization_config:
            raise ValueError("its base model is quantised, and merging needs unquantised weights")
        return _load(folder, base.skeleton, base.text_name)


def _load(folder: Path, skeleton: Skeleton, rename: Callable[[str], str | None]) -> Lora:
    """`rename` maps the adapter's names to the skeleton's, or to None for another part of an image model."""
    config = read_lora_config(folder)
    patches: dict[str, Patch] = defaultdict(Patch)
    for module, parts in _read_modules(folder).items():
        if (prefix := rename(f"{module}.")) is None:
            continue
        _add_low_rank_parts(patches, prefix, module, parts, config, skeleton)
        _add_saved_parts(patches, prefix, module, parts, config)
    if unknown := [name for name in patches if name not in skeleton.shapes]:
        raise ValueError(f"it changes {min(unknown)}, which the base model does not have")
    unties_head = _follow_ties(patches, skeleton)
    table = patches[skeleton.embedding].replacement if skeleton.embedding in patches else None
    vocab_size = skeleton.shapes.get(skeleton.embedding, [0])[0] if table is None else len(table)
    _check_shapes(patches, skeleton, vocab_size)
    return Lora(dict(patches), vocab_size, unties_head)


def _read_modules(folder: Path) -> dict[str, dict[str, torch.Tensor]]:
    """The adapter's tensors, by module and part. They are mapped from the file, not copied."""
    if not (folder / ADAPTER_WEIGHTS).exists():
        if (folder / "adapter_model.bin").exists():
            raise ValueError("it has only pickled weights (adapter_model.bin): convert them to safetensors")
        raise ValueError(f"it has an {ADAPTER_CONFIG} but no {ADAPTER_WEIGHTS}")
    try:
        tensors = load_file(folder / ADAPTER_WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise ValueError(f"cannot read {ADAPTER_WEIGHTS}: {first_line(error)}") from error
    if not tensors:
        raise ValueError(f"its {ADAPTER_WEIGHTS} holds no tensors")
    modules: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if not (match := KEY.fullmatch(re.sub(r"\.default\b", "", key))):
            raise ValueError(f"its tensor {key} belongs to no module")
        if not tensor.is_floating_point() or not tensor.isfinite().all():
            raise ValueError(f"its tensor {key} does not hold finite floating-point numbers")
        modules[match["module"]][match["part"]] = tensor
    return modules


def _add_low_rank_parts(
    patches: dict[str, Patch],
    prefix: str,
    module: str,
    parts: dict[str, torch.Tensor],
    config: LoraConfig,
    skeleton: Skeleton,
) -> None:
    """Move a module's factors, and what goes with them, from `parts` to `patches`."""
    pair = next((pair for pair in FACTOR_PARTS if all(part in parts for part in pair)), None)
    if pair is None:
        return
    down, up = (parts.pop(part).float() for part in pair)
    rank, scale, name = config.rank(module), config.scale(module), f"{prefix}weight"
    if (down.ndim, up.ndim) != (2, 2) or (down.shape[0], up.shape[1]) != (rank, rank):
        raise ValueError(f"expected matrices of rank {rank} for {module}, got {list(down.shape)} and {list(up.shape)}")
    # PEFT, too, goes by the layer's class, whatever the config's fan_in_fan_out says.
    inputs_first = name in skeleton.transposed or pair[0] == "lora_embedding_A"
    patches[name].factors = (down.T, up.T * scale) if inputs_first else (up * scale, down)
    if config.use_dora:
        magnitude = parts.pop("lora_magnitude_vector", parts.pop("lora_magnitude_vector.weight", None))
        if magnitude is None or magnitude.numel() != len(up):
            raise ValueError(f"it uses DoRA, but has no lora_magnitude_vector of length {len(up)} for {module}")
        patches[name].magnitude = magnitude.float().reshape((1, -1) if inputs_first else (-1, 1))
    if (bias := parts.pop("lora_B.bias", None)) is not None:
        patches[f"{prefix}bias"].offset = bias.float() * scale


def _add_saved_parts(
    patches: dict[str, Patch], prefix: str, module: str, parts: dict[str, torch.Tensor], config: LoraConfig
) -> None:
    """Add the tensors that replace all or some of a base parameter: biases, modules_to_save, and trained tokens."""
    for part, tensor in parts.items():
        holder, _, parameter = part.rpartition(".")
        if part.startswith("lora_"):
            raise ValueError(f"its tensor {module}.{part} is not part of a complete LoRA or DoRA layer")
        if parameter == "trainable_tokens_delta":  # despite its name, it holds whole rows
            patches[f"{prefix}weight"].token_rows = (config.trained_tokens(module), tensor)
        elif holder in ("", "modules_to_save") and config.trains_a_copy_of(module):
            patches[prefix + parameter].saved_copy = tensor
        elif holder != "original_module" or config.trains_a_copy_of(module):  # else nothing uses the original any more
            patches[prefix + parameter].saved_base = tensor


def _follow_ties(patches: dict[str, Patch], skeleton: Skeleton) -> bool:
    """Give a tied embedding table and head what they still share. Returns whether the adapter changes either."""
    changed = [name for name in patches if name in skeleton.tied or name in skeleton.tied.values()]
    if not changed:
        return False
    if skeleton.tied != {skeleton.head: skeleton.embedding}:
        raise ValueError(f"it changes {min(changed)}, which the model shares between several layers")
    table, head = patches[skeleton.embedding], patches[skeleton.head]
    for patch, other in ((table, head), (head, table)):
        if patch.saved_base is None:
            patch.saved_base = other.saved_base
    head.token_rows = head.token_rows or table.token_rows
    return True


def _check_shapes(patches: dict[str, Patch], skeleton: Skeleton, vocab_size: int) -> None:
    per_token = {skeleton.embedding, skeleton.head, skeleton.head.removesuffix("weight") + "bias"}
    for name in sorted(patches.keys() | (per_token & skeleton.shapes.keys())):
        patch, base = patches.get(name, Patch()), skeleton.shapes[name]
        expected = (vocab_size, *base[1:]) if name in per_token else base
        shapes = [base if patch.replacement is None else tuple(patch.replacement.shape)]
        if patch.factors is not None:
            shapes.append((patch.factors[0].shape[0], patch.factors[1].shape[1]))
        if patch.offset is not None:
            shapes.append(tuple(patch.offset.shape))
        if wrong := [shape for shape in shapes if shape != expected]:
            raise ValueError(f"expected the shape {list(expected)} for {name}, got {list(wrong[0])}")
        if patch.token_rows is not None:
            tokens, rows = patch.token_rows
            if rows.shape != (len(tokens), *expected[1:]) or not all(0 <= token < expected[0] for token in tokens):
                raise ValueError(f"its trainable_token_indices do not match its rows for {name}")
