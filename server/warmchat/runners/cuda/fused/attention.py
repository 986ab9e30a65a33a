"""A layer's attention, from its input to its output projection."""

import torch
from torch import Tensor

from warmchat.models.spec.model import AttentionSpec, ModelSpec
from warmchat.runners.cuda.fused.step import StepContext
from warmchat.runners.cuda.fused.weights import Weights
from warmchat.runners.cuda.ops.attention import HeadNorm
from warmchat.runners.hf.paged_attention import AttentionParams


def kv_layers(spec: ModelSpec) -> dict[int, AttentionSpec]:
    """The layers that have KV of their own, by index, in the order of `Pool.layers`."""
    mixers = enumerate(layer.mixer for layer in spec.layers)
    return {index: mixer for index, mixer in mixers if isinstance(mixer, AttentionSpec) and mixer.kv_from is None}


class Attention:
    def __init__(self, weights: Weights, attention: AttentionSpec, index: int) -> None:
        spec = weights.spec
        prefix, layer = spec.layer_prefix(index), spec.layers[index]
        projected = spec.mixer_inputs(layer)
        self._heads, self._qkv_width, self._is_gated = spec.heads, projected[0].outputs, attention.gate is not None
        self._kv_layer = list(kv_layers(spec)).index(index if attention.kv_from is None else attention.kv_from)
        self._rope = spec.ropes.index(attention.rope) if attention.rope else None
        self._input = weights.projection(prefix, projected, spec.hidden)
        self._output = weights.linear(prefix, attention.output, spec.mixer_width(layer), spec.hidden)
        self._norm = _head_norm(weights, attention, prefix)
        sinks = weights.vector(prefix + attention.sinks, spec.heads) if attention.sinks else None
        self._params = AttentionParams(attention.scale, attention.window, attention.softcap, sinks)

    def __call__(self, step: StepContext, inputs: Tensor) -> Tensor:
        projected = self._input(inputs)
        qkv, gates = projected[:, : self._qkv_width], projected[:, self._qkv_width :]
        rotations = None if self._rope is None else step.rotations[self._rope]
        query = step.attention.rope_and_write_kv(self._kv_layer, qkv, self._heads, rotations, self._norm)
        if step.query_growth is not None:
            query *= step.query_growth
        attended = step.attention.attend(self._kv_layer, query, self._params, gates if self._is_gated else None)
        return self._output(attended.flatten(1))


def _head_norm(weights: Weights, attention: AttentionSpec, prefix: str) -> HeadNorm | None:
    if not attention.qk_norm:
        return None
    spec, gains = weights.spec, []
    kv_heads, size = spec.kv_shape(attention)
    head_counts = [spec.heads, kv_heads] if attention.kv_from is None else [spec.heads]
    for norm, heads in zip(attention.qk_norms or (), head_counts, strict=False):
        length = size if attention.qk_norm == "head" else heads * size
        gains.append(weights.gains(prefix, norm, length).view(-1, size).expand(heads, -1))
    return HeadNorm(attention.qk_norm, torch.cat(gains), spec.norm_epsilon, attention.norms_values)
