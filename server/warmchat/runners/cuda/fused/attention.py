"""A layer's attention, from its input to its output projection."""

import torch
from torch import Tensor

from warmchat.models.spec.model import AttentionSpec
from warmchat.runners.cuda.fused.indexer import Indexer
from warmchat.runners.cuda.fused.states import StateLayout
from warmchat.runners.cuda.fused.step import StepContext
from warmchat.runners.cuda.fused.weights import Weights
from warmchat.runners.cuda.ops.attention import HeadNorm
from warmchat.runners.hf.paged_attention import AttentionParams


class Attention:
    def __init__(
        self, weights: Weights, attention: AttentionSpec, index: int, kv_layer: int, states: StateLayout
    ) -> None:
        spec = weights.spec
        prefix, layer = spec.layer_prefix(index), spec.layers[index]
        projected = spec.mixer_inputs(layer)
        self._spec, self._heads, self._widths = attention, spec.heads, [each.outputs for each in projected]
        self._kv_layer = kv_layer
        self._rope = spec.ropes.index(attention.rope) if attention.rope else None
        self._input = weights.projection(prefix, projected, spec.hidden)
        self._output = weights.linear(prefix, attention.output, spec.mixer_width(layer), spec.hidden)
        self._norm, self._params = _head_norm(weights, attention, prefix), attention_params(weights, attention, prefix)
        indexer = attention.indexer
        self._indexer = Indexer(weights, indexer, attention.rope, prefix, self._kv_layer, states) if indexer else None

    def write_kv(self, step: StepContext, inputs: Tensor) -> list[Tensor]:
        """Returns the queries, and then the input projection's other parts."""
        qkv, *others = self._input(inputs).split(self._widths, dim=1)
        rotations = self._rotations(step)
        return [step.attention.rope_and_write_kv(self._kv_layer, qkv, self._heads, rotations, self._norm), *others]

    def __call__(self, step: StepContext, inputs: Tensor) -> Tensor:
        query, *others = self.write_kv(step, inputs)
        if step.query_growth is not None:
            query *= step.query_growth
        gates = others[0] if self._spec.gate else None
        chosen = self._indexer(step, others[-1], self._rotations(step)) if self._indexer else None
        attended = step.attention.attend(
            self._kv_layer, query, self._params, gates, sees_spans=self._spec.sees_spans, chosen=chosen
        )
        return self._output(attended.flatten(1))

    def _rotations(self, step: StepContext) -> Tensor | None:
        return None if self._rope is None else step.rotations[self._rope]


def attention_params(weights: Weights, attention: AttentionSpec, prefix: str) -> AttentionParams:
    sinks = weights.vector(prefix + attention.sinks, weights.spec.heads) if attention.sinks else None
    return AttentionParams(attention.scale, attention.window, attention.softcap, sinks)


def _head_norm(weights: Weights, attention: AttentionSpec, prefix: str) -> HeadNorm | None:
    if not attention.qk_norm:
        return None
    spec, gains = weights.spec, []
    kv_heads, size = spec.kv_shape(attention)
    head_counts = [spec.heads, kv_heads] if attention.kv_from is None else [spec.heads]
    for norm, heads in zip(attention.qk_norms or (None, None), head_counts, strict=False):
        length = size if attention.qk_norm == "head" else heads * size
        gains.append(weights.gains(prefix, norm, length).view(-1, size).expand(heads, -1))
    return HeadNorm(attention.qk_norm, torch.cat(gains), spec.norm_epsilon, attention.norms_values)
