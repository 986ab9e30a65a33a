"""The forward pass that a `ModelSpec` describes, in ten launches a layer, on the transformers model's own weights."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from warmchat.models.feed_forward import Activation
from warmchat.models.projections import module_of
from warmchat.models.spec import AttentionSpec, ModelSpec
from warmchat.runners.cuda import ops
from warmchat.runners.cuda.ops import HeadNorm, Update
from warmchat.runners.hf.paged_attention import AttentionParams
from warmchat.runners.hf.rotations import Rotations


class _Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True, slots=True)
class _Layer:
    attention: AttentionSpec
    activation: Activation
    rope: int | None  # its index in `ModelSpec.ropes`
    qkv: _Projection
    output: _Projection
    gate_up: _Projection
    down: _Projection
    head_norm: HeadNorm | None
    # The gains of the spec's norms.
    before_attention: Tensor | None
    after_attention: Tensor | None
    before_mlp: Tensor | None
    after_mlp: Tensor | None


def _joined(modules: list[Any]) -> _Projection:
    """One product for several. The modules become views of it, so they still work and nothing is held twice."""
    if len(modules) == 1:
        return _Projection(modules[0].weight, modules[0].bias)
    weight = torch.cat([module.weight for module in modules])
    for module, part in zip(modules, weight.split([len(module.weight) for module in modules]), strict=True):
        module.weight.data = part
    return _Projection(weight, None if modules[0].bias is None else torch.cat([module.bias for module in modules]))


def _load_layer(model: Any, spec: ModelSpec, index: int) -> _Layer:
    layer, prefix = spec.layers[index], spec.layer_prefix(index)
    attention, mlp, norms = spec.attentions[index], layer.mlp, layer.norms
    assert spec.is_dense and mlp

    def projection(*names: str) -> _Projection:
        return _joined([model.get_submodule(prefix + name) for name in names])

    def gain(name: str | None) -> Tensor | None:
        return _gain(model, spec, prefix + name) if name else None

    head_norm = None
    if attention.qk_norm:
        gains = [_gain(model, spec, prefix + name).view(-1, spec.head_size) for name in attention.qk_norms]
        for_each_head = [gains[0].expand(spec.heads, -1), gains[1].expand(spec.kv_heads, -1)]
        head_norm = HeadNorm(attention.qk_norm, torch.cat(for_each_head))
    return _Layer(
        attention=attention,
        activation=mlp.activation,
        rope=spec.ropes.index(attention.rope) if attention.rope else None,
        qkv=projection(*map(module_of, attention.qkv)),
        output=projection(attention.output),
        gate_up=projection(*mlp.gate_up),
        down=projection(mlp.down),
        head_norm=head_norm,
        before_attention=gain(norms.before_attention),
        after_attention=gain(norms.after_attention),
        before_mlp=gain(norms.before_mlp),
        after_mlp=gain(norms.after_mlp),
    )


def _gain(model: Any, spec: ModelSpec, norm: str) -> Tensor:
    gain: Tensor = model.get_submodule(norm).weight.float() + spec.norm_offset
    return gain


class FusedLayers:
    @torch.no_grad()
    def __init__(self, model: Any, spec: ModelSpec) -> None:
        self._spec = spec
        self._layers = [_load_layer(model, spec, index) for index in range(len(spec.layers))]
        self._rotations = [Rotations(rope, model.device) for rope in spec.ropes]
        self._final_gain, self._head = _gain(model, spec, spec.final_norm), model.get_submodule(spec.head)

    def __call__(self, step: ops.KernelAttention, embeddings: Tensor) -> Tensor:
        """`embeddings` come from the model's own embedding module, which has applied `embedding_scale`."""
        spec, fields, epsilon = self._spec, step.fields, self._spec.norm_epsilon
        rotations = [rotate(fields.rope_positions, fields.rope_variants) for rotate in self._rotations]
        growth = self._query_growth(fields.rope_positions)
        residual, update = torch.zeros_like(embeddings), Update(embeddings, scale=spec.input_scale)
        for index, layer in enumerate(self._layers):
            attention = layer.attention
            qkv = linear(ops.add_and_norm(residual, update, layer.before_attention, epsilon), *layer.qkv)
            rotation = None if layer.rope is None else rotations[layer.rope]
            query = step.rope_and_write_kv(index, qkv, rotation, layer.head_norm, epsilon)
            if growth is not None:
                query *= growth
            attended = step.attend(index, query, AttentionParams(attention.scale, attention.window, attention.softcap))
            update = Update(linear(attended.flatten(1), *layer.output), layer.after_attention, spec.residual_scale)

            gate_up = linear(ops.add_and_norm(residual, update, layer.before_mlp, epsilon), *layer.gate_up)
            gated = ops.gate(gate_up, layer.activation)
            update = Update(linear(gated, *layer.down), layer.after_mlp, spec.residual_scale)
        return self._logits(ops.add_and_norm(residual, update, self._final_gain, epsilon)[fields.logits_indices])

    def _query_growth(self, positions: Tensor) -> Tensor | None:
        growth = self._spec.query_growth
        return 1 + growth.rate * (positions // growth.period).float().log1p()[:, None, None] if growth.rate else None

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._head(hidden)
        if (scale := self._spec.logit_scale) != 1:
            logits *= scale
        return torch.tanh(logits / cap) * cap if (cap := self._spec.logit_softcap) else logits
