"""A layer's latent attention (see `LatentSpec`), from its input to its output projection."""

import torch
from torch import Tensor

from warmchat.models.spec.attention_parts import LatentSpec
from warmchat.models.spec.model import AttentionSpec
from warmchat.runners.cuda.fused.attention import attention_params
from warmchat.runners.cuda.fused.step import StepContext
from warmchat.runners.cuda.fused.weights import Weights
from warmchat.runners.cuda.ops.norms import rms_norm


class LatentAttention:
    def __init__(
        self, weights: Weights, attention: AttentionSpec, latent: LatentSpec, index: int, kv_layer: int
    ) -> None:
        spec = weights.spec
        prefix, layer = spec.layer_prefix(index), spec.layers[index]
        projected = spec.mixer_inputs(layer)
        assert attention.rope
        self._spec, self._widths, self._sees_spans = latent, [each.outputs for each in projected], attention.sees_spans
        self._kv_layer, self._rope = kv_layer, spec.ropes.index(attention.rope)
        self._input = weights.projection(prefix, projected, spec.hidden)
        self._output = weights.linear(prefix, attention.output, spec.mixer_width(layer), spec.hidden)
        self._gains = weights.gains(prefix, latent.norm, latent.rank)
        self._params = attention_params(weights, attention, prefix)
        if rank := latent.query_rank:
            self._query_gains = weights.gains(prefix, latent.query_norm, rank)
            self._query_expansion = weights.linear(prefix, latent.query_expansion, rank, spec.heads * latent.query_size)
        # The keys' half is applied transposed, which codes that are grouped by row do not allow. So both are floats.
        sizes = [latent.plain_size, latent.value_size]
        expansion = weights.vector(f"{prefix}{latent.expansion}.weight", spec.heads * sum(sizes) * latent.rank)
        halves = expansion.to(weights.dtype).view(spec.heads, -1, latent.rank).split(sizes, dim=1)
        self._to_keys, self._to_values = halves

    def __call__(self, step: StepContext, inputs: Tensor) -> Tensor:
        latent, layer = self._spec, self._kv_layer
        queries, kv = self._input(inputs).split(self._widths, dim=1)
        if latent.query_rank:
            queries = self._query_expansion(rms_norm(queries, self._query_gains, latent.epsilon))
        queries = queries.unflatten(1, (-1, latent.query_size))
        if step.query_growth is not None:
            queries *= step.query_growth
        plain, rotated = queries.split([latent.plain_size, latent.rotated_size], dim=2)
        rotations = step.rotations[self._rope]
        rotated = step.attention.rope_and_write_latent(layer, latent, rotated, kv, rotations, self._gains)
        absorbed = torch.bmm(plain.transpose(0, 1), self._to_keys)
        attended = step.attention.attend(
            layer, rotated, self._params, sees_spans=self._sees_spans, latent_query=absorbed
        )
        return self._output(torch.bmm(attended.transpose(0, 1), self._to_values.mT).transpose(0, 1).flatten(1))
