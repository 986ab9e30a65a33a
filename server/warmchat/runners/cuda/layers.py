"""A Llama-like model's forward pass in ten launches a layer, on the stock model's own weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from warmchat.errors import Unsuitable
from warmchat.runners.cuda import ops
from warmchat.runners.hf.internals import LlamaLayer, llama_obstacle, llama_parts, windows
from warmchat.runners.hf.paged_attention import AttentionParams


def _joined(*modules: Any) -> tuple[Tensor, Tensor | None]:
    """One product for several. The modules become views of it, so they still work and nothing is held twice."""
    weight = torch.cat([module.weight for module in modules])
    for module, part in zip(modules, weight.split([len(module.weight) for module in modules]), strict=True):
        module.weight.data = part
    return weight, None if modules[0].bias is None else torch.cat([module.bias for module in modules])


@dataclass(frozen=True, slots=True)
class _Layer:
    stock: LlamaLayer
    qkv: tuple[Tensor, Tensor | None]
    gate_and_up: tuple[Tensor, Tensor | None]
    head_gains: Tensor | None
    window: int | None


class FusedLayers:
    @torch.no_grad()
    def __init__(self, model: Any) -> None:
        if obstacle := llama_obstacle(model.config):
            raise Unsuitable(obstacle)
        self._parts, self._epsilon = llama_parts(model), model.config.rms_norm_eps
        self._layers = [
            _Layer(
                layer,
                _joined(*layer.qkv),
                _joined(*layer.gate_and_up),
                torch.stack(layer.head_gains) if layer.head_gains else None,
                window,
            )
            for layer, window in zip(self._parts.layers, windows(model.config), strict=True)
        ]

    def __call__(self, step: ops.KernelAttention, embeddings: Tensor) -> Tensor:
        parts, epsilon = self._parts, self._epsilon
        angles = step.fields.positions[:, None].float() * parts.frequencies
        rotations = torch.cat([angles.cos(), angles.sin()], dim=1) * parts.rope_scale
        stream, change = torch.zeros_like(embeddings), embeddings
        for index, layer in enumerate(self._layers):
            qkv = linear(ops.add_and_norm(stream, change, layer.stock.first_gain, epsilon), *layer.qkv)
            query = step.place_heads(index, qkv, rotations, layer.head_gains, epsilon)
            attended = step.attend(index, query, AttentionParams(query.shape[2] ** -0.5, layer.window)).flatten(1)
            normed = ops.add_and_norm(stream, layer.stock.output(attended), layer.stock.second_gain, epsilon)
            change = layer.stock.down(ops.gate(linear(normed, *layer.gate_and_up)))
        logits: Tensor = parts.head(ops.add_and_norm(stream, change, parts.last_gain, epsilon)[step.fields.wanted])
        return logits
