"""What a `ModelSpec`'s layers keep in the KV pages."""

from collections.abc import Sequence

import torch

from warmchat.models.spec.model import AttentionSpec, ModelSpec
from warmchat.runners.cuda.layout import Sparsity
from warmchat.runners.cuda.ops.attention import latent_group
from warmchat.runners.hf.pool import KVLayout


def kv_layers(spec: ModelSpec) -> dict[int, AttentionSpec]:
    """The layers that have KV of their own, by index, in the order of `Pool.layers`."""
    mixers = enumerate(layer.mixer for layer in spec.layers)
    return {index: mixer for index, mixer in mixers if isinstance(mixer, AttentionSpec) and mixer.kv_from is None}


def kv_places(spec: ModelSpec) -> dict[int, int]:
    """For each layer with attention, the index in `Pool.layers` of the KV that it reads."""
    own = {index: place for place, index in enumerate(kv_layers(spec))}
    mixers = {index: layer.mixer for index, layer in enumerate(spec.layers) if isinstance(layer.mixer, AttentionSpec)}
    return {index: own[index if mixer.kv_from is None else mixer.kv_from] for index, mixer in mixers.items()}


def kv_layout(specs: Sequence[ModelSpec], device: torch.device, dtype: torch.dtype) -> KVLayout:
    """The pages of a model, and of its draft head if that follows."""
    return attention_layout([(spec, each) for spec in specs for each in kv_layers(spec).values()], device, dtype)


def attention_layout(
    attentions: Sequence[tuple[ModelSpec, AttentionSpec]], device: torch.device, dtype: torch.dtype
) -> KVLayout:
    """A latent takes the place of a layer's values, and the rotated key that of its keys."""
    layout, zeros = KVLayout(), torch.empty(0, device=device, dtype=dtype).new_zeros
    for spec, attention in attentions:
        if latent := attention.latent:
            layout.add(latent_group(spec.heads), zeros((1, latent.rotated_size)), zeros((1, latent.rank)))
        else:
            layout.add(spec.heads, zeros(spec.kv_shape(attention)), zeros(spec.kv_shape(attention)))
        if indexer := attention.indexer:
            layout.add_indexer(zeros(indexer.size), indexer.group)
    return layout


def sparsity(spec: ModelSpec) -> Sparsity | None:
    most_keys = [attention.indexer.most_keys for attention in spec.attentions if attention.indexer]
    return Sparsity(max(most_keys), spec.max_positions) if most_keys else None
