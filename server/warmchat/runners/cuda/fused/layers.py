"""The layers of a model or of a draft head, from the residual stream's first value to the final norm."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from warmchat.models.progress import Progress
from warmchat.models.spec.model import ModelSpec
from warmchat.runners.cuda.fused.attention import Attention
from warmchat.runners.cuda.fused.blocks import Block, layer_blocks
from warmchat.runners.cuda.fused.ngrams import Ngrams
from warmchat.runners.cuda.fused.placeholders import Placed
from warmchat.runners.cuda.fused.states import StateLayout
from warmchat.runners.cuda.fused.step import StepContext
from warmchat.runners.cuda.fused.streams import HyperConnection
from warmchat.runners.cuda.fused.weights import Weights
from warmchat.runners.cuda.layout import AXES
from warmchat.runners.cuda.ops.attention import KernelAttention
from warmchat.runners.cuda.ops.norms import Update, add_and_norm
from warmchat.runners.cuda.ops.recurrent import KernelRecurrence
from warmchat.runners.hf.rotations import Rotations


class Layers:
    def __init__(self, weights: Weights, kv_places: Mapping[int, int], progress: Progress) -> None:
        """See `pages.kv_places`."""
        self._spec = spec = weights.spec
        self._final_gain = weights.stream_gains("", spec.final_norm, is_offset=spec.offsets_final_norm)
        self._final_connection = None
        if streams := spec.streams:
            self._final_connection = HyperConnection(weights, streams, streams.final, injects=False)
            self._final_gain = self._final_connection.gains
        self._rotations = [Rotations(rope, weights.device) for rope in spec.ropes]
        self._layers: list[list[Block]] = []
        states = StateLayout()
        for index in range(len(spec.layers)):
            progress("Loading weights", index, len(spec.layers))
            self._layers.append(layer_blocks(weights, index, kv_places, states))
        self.state_floats = states.floats
        computes = (block.compute for blocks in self._layers for block in blocks)
        self.ngram_lookups = [each.look_up for each in computes if isinstance(each, Ngrams)]  # to call before each step

    def begin(
        self,
        attention: KernelAttention,
        recurrence: KernelRecurrence,
        inputs: Tensor,
        layer_inputs: Tensor | None = None,
    ) -> StepContext:
        """`inputs` become the residual stream, so the layers overwrite them."""
        fields, streams = attention.fields, self._spec.streams
        residual = inputs[:, None].repeat(1, streams.count, 1) if streams else inputs
        rotations = [rotate(fields.axis_positions.view(-1, AXES), fields.rope_variants) for rotate in self._rotations]
        growth = self._query_growth(fields.rope_positions)
        return StepContext(fields, attention, recurrence, residual, rotations, growth, layer_inputs)

    def __call__(self, step: StepContext, deep: Sequence[Placed] = ()) -> Tensor:
        """Every token's streams after the final norm. `deep` is added to the first layers' outputs."""
        update, residual, epsilon = Update(None), step.residual, self._spec.norm_epsilon
        for index, blocks in enumerate(self._layers):
            for block in blocks:
                update = block(step, add_and_norm(residual, update, block.gain_before, epsilon))
            if index < len(deep):
                add_and_norm(residual, update, None, epsilon)
                residual[deep[index].indices] += deep[index].rows
                update = Update(None)
        return add_and_norm(residual, update, self._final_gain, epsilon)

    def wanted(self, step: StepContext, normed: Tensor) -> Tensor:
        """The hidden state of each token whose logits are wanted."""
        hidden = normed.index_select(0, step.fields.logits_indices)
        return self._final_connection(hidden)[0] if self._final_connection else hidden

    def write_first_kv(self, step: StepContext) -> None:
        """Run the first layer only as far as its keys and values."""
        block = self._layers[0][0]
        assert isinstance(block.compute, Attention)
        block.compute.write_kv(
            step, add_and_norm(step.residual, Update(None), block.gain_before, self._spec.norm_epsilon)
        )

    def _query_growth(self, positions: Tensor) -> Tensor | None:
        growth = self._spec.query_growth
        return 1 + growth.rate * (positions // growth.period).float().log1p()[:, None, None] if growth.rate else None


def scaled_logits(logits: Tensor, spec: ModelSpec) -> Tensor:
    if (scale := spec.logit_scale) != 1:
        logits *= scale
    return torch.tanh(logits / cap) * cap if (cap := spec.logit_softcap) else logits
