"""A model as a list of blocks, each of which reads the residual stream and adds to it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmchat.models.progress import Progress
from warmchat.models.spec.model import AttentionSpec
from warmchat.models.spec.recurrent import ShortConvSpec
from warmchat.runners.cuda.fused.attention import Attention
from warmchat.runners.cuda.fused.embeddings import look_up
from warmchat.runners.cuda.fused.feed_forward import Experts, LayerInputMlp, LayerInputs, Mlp
from warmchat.runners.cuda.fused.recurrent import MatrixState, ShortConv, state_floats
from warmchat.runners.cuda.fused.step import StepContext
from warmchat.runners.cuda.fused.weights import Projection, Weights
from warmchat.runners.cuda.ops.attention import KernelAttention
from warmchat.runners.cuda.ops.norms import Update, add_and_norm
from warmchat.runners.cuda.ops.recurrent import KernelRecurrence
from warmchat.runners.hf.rotations import Rotations

Compute = Callable[[StepContext, Tensor], Tensor]


@dataclass(frozen=True, slots=True)
class Block:
    compute: Compute
    gain_before: Tensor | None  # of the norm of its input
    gain_after: Tensor | None
    sum_scale: float = 1.0  # see `Update`


class FusedModel:
    def __init__(self, weights: Weights, is_tied: bool, progress: Progress) -> None:
        """`is_tied` says that the head is the embedding table."""
        self.spec, self.device, self.dtype = weights.spec, weights.device, weights.dtype
        spec = weights.spec
        self._table = weights.matrix(f"{spec.embeddings}.weight", spec.hidden, spec.vocabulary)
        self._head = (
            Projection([(self._table, None)])
            if is_tied
            else weights.linear("", spec.head, spec.hidden, spec.vocabulary)
        )
        self._final_gain = weights.stream_gains("", spec.final_norm)
        self._rotations = [Rotations(rope, weights.device) for rope in spec.ropes]
        self._layer_inputs = LayerInputs(weights, spec.layer_inputs) if spec.layer_inputs else None
        self._blocks: list[Block] = []
        for index, layer in enumerate(spec.layers):
            progress("Loading weights", index, len(spec.layers))
            self._blocks += _layer_blocks(weights, index)
            if layer.output_scale:
                scale = float(weights.vector(spec.layer_prefix(index) + layer.output_scale, 1))
                self._blocks[-1] = replace(self._blocks[-1], sum_scale=scale)

    def __call__(
        self, attention: KernelAttention, recurrence: KernelRecurrence, overrides: Mapping[int, NDArray[np.float32]]
    ) -> Tensor:
        """The wanted tokens' logits. `overrides` are embeddings, by index, in place of those tokens' own."""
        spec, fields = self.spec, attention.fields
        residual = self._embed(fields.tokens, overrides)
        step = StepContext(
            fields,
            attention,
            recurrence,
            residual,
            [rotate(fields.rope_positions, fields.rope_variants) for rotate in self._rotations],
            self._query_growth(fields.rope_positions),
            self._layer_inputs(fields.tokens, residual) if self._layer_inputs else None,
        )
        update = Update(None)
        for block in self._blocks:
            output = block.compute(step, add_and_norm(residual, update, block.gain_before, spec.norm_epsilon))
            update = Update(output, block.gain_after, spec.residual_scale, block.sum_scale)
        hidden = add_and_norm(residual, update, self._final_gain, spec.norm_epsilon)
        return self._logits(hidden.index_select(0, fields.logits_indices))

    def _embed(self, tokens: Tensor, overrides: Mapping[int, NDArray[np.float32]]) -> Tensor:
        hidden = look_up(self._table, tokens, self.dtype)
        if self.spec.embedding_scale != 1:
            hidden *= self.spec.embedding_scale
        if overrides:
            hidden[list(overrides)] = torch.from_numpy(np.stack(list(overrides.values()))).to(hidden)
        if self.spec.input_scale != 1:
            hidden *= self.spec.input_scale
        return hidden

    def _query_growth(self, positions: Tensor) -> Tensor | None:
        growth = self.spec.query_growth
        return 1 + growth.rate * (positions // growth.period).float().log1p()[:, None, None] if growth.rate else None

    def _logits(self, hidden: Tensor) -> Tensor:
        logits = self._head(hidden)
        if (scale := self.spec.logit_scale) != 1:
            logits *= scale
        return torch.tanh(logits / cap) * cap if (cap := self.spec.logit_softcap) else logits


def _layer_blocks(weights: Weights, index: int) -> Iterator[Block]:
    spec = weights.spec
    layer, prefix = spec.layers[index], spec.layer_prefix(index)

    def block(compute: Compute, norm_before: str | None, norm_after: str | None) -> Block:
        return Block(compute, weights.stream_gains(prefix, norm_before), weights.stream_gains(prefix, norm_after))

    if mixer := _mixer(weights, index):
        yield block(mixer, layer.norms.before_attention, layer.norms.after_attention)
    mlp = Mlp(weights, layer.mlp, prefix) if layer.mlp else None
    if feed_forward := Experts(weights, layer.experts, mlp, prefix) if layer.experts else mlp:
        yield block(feed_forward, layer.norms.before_mlp, layer.norms.after_mlp)
    if inputs := spec.layer_inputs:
        yield block(LayerInputMlp(weights, inputs, index), None, inputs.norm)


def _mixer(weights: Weights, index: int) -> Compute | None:
    spec = weights.spec
    mixer, prefix = spec.layers[index].mixer, spec.layer_prefix(index)
    if mixer is None:
        return None
    if isinstance(mixer, AttentionSpec):
        return Attention(weights, mixer, index)
    state = sum(map(state_floats, replace(spec, layers=spec.layers[:index]).recurrent_mixers))
    if isinstance(mixer, ShortConvSpec):
        return ShortConv(weights, mixer, prefix, state)
    return MatrixState(weights, mixer, prefix, state)
