"""A model's forward pass: its embeddings, its layers' blocks, and its output head."""

import torch
from torch import Tensor

from warmchat.models.progress import Progress
from warmchat.runners.cuda.fused.blocks import Block, layer_blocks
from warmchat.runners.cuda.fused.embeddings import look_up
from warmchat.runners.cuda.fused.feed_forward import LayerInputs
from warmchat.runners.cuda.fused.ngrams import Ngrams
from warmchat.runners.cuda.fused.placeholders import Placed, upload_placeholders
from warmchat.runners.cuda.fused.states import StateLayout
from warmchat.runners.cuda.fused.step import StepContext
from warmchat.runners.cuda.fused.streams import HyperConnection
from warmchat.runners.cuda.fused.weights import Projection, Weights
from warmchat.runners.cuda.layout import AXES
from warmchat.runners.cuda.ops.attention import KernelAttention
from warmchat.runners.cuda.ops.norms import Update, add_and_norm, rms_norm
from warmchat.runners.cuda.ops.recurrent import KernelRecurrence
from warmchat.runners.cuda.runner import Overrides
from warmchat.runners.hf.rotations import Rotations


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
        self._embedding_gain = weights.gains("", None, spec.hidden) if spec.norms_embeddings else None
        self._final_gain = weights.stream_gains("", spec.final_norm, is_offset=spec.offsets_final_norm)
        self._final_connection = None
        if streams := spec.streams:
            self._final_connection = HyperConnection(weights, streams, streams.final, injects=False)
            self._final_gain = self._final_connection.gains
        self._rotations = [Rotations(rope, weights.device) for rope in spec.ropes]
        self._layer_inputs = LayerInputs(weights, spec.layer_inputs) if spec.layer_inputs else None
        self._layers: list[list[Block]] = []
        states = StateLayout()
        for index in range(len(spec.layers)):
            progress("Loading weights", index, len(spec.layers))
            self._layers.append(layer_blocks(weights, index, states))
        self.state_floats = states.floats
        computes = (block.compute for blocks in self._layers for block in blocks)
        self.ngram_lookups = [each.look_up for each in computes if isinstance(each, Ngrams)]  # to call before each step

    def __call__(self, attention: KernelAttention, recurrence: KernelRecurrence, overrides: Overrides) -> Tensor:
        """The wanted tokens' logits."""
        spec, fields = self.spec, attention.fields
        levels = upload_placeholders(overrides, self.device, self.dtype)
        given, deep = levels[0] if levels else None, levels[1:]
        if deep and not spec.takes_deep_embeddings:
            raise ValueError("this model takes one row for each placeholder, but got several")
        embedded = self._embed(fields.tokens, given)
        residual = embedded[:, None].repeat(1, spec.streams.count, 1) if spec.streams else embedded
        step = StepContext(
            fields,
            attention,
            recurrence,
            residual,
            [rotate(fields.axis_positions.view(-1, AXES), fields.rope_variants) for rotate in self._rotations],
            self._query_growth(fields.rope_positions),
            self._layer_inputs(fields.tokens, embedded, given and given.indices) if self._layer_inputs else None,
        )
        update = Update(None)
        for index, blocks in enumerate(self._layers):
            for block in blocks:
                update = block(step, add_and_norm(residual, update, block.gain_before, spec.norm_epsilon))
            if index < len(deep):
                add_and_norm(residual, update, None, spec.norm_epsilon)
                residual[deep[index].indices] += deep[index].rows
                update = Update(None)
        hidden = add_and_norm(residual, update, self._final_gain, spec.norm_epsilon)
        hidden = hidden.index_select(0, fields.logits_indices)
        return self._logits(self._final_connection(hidden)[0] if self._final_connection else hidden)

    def _embed(self, tokens: Tensor, given: Placed | None) -> Tensor:
        hidden = look_up(self._table, tokens, self.dtype)
        if self._embedding_gain is not None:
            hidden = rms_norm(hidden, self._embedding_gain, self.spec.norm_epsilon)
        if self.spec.embedding_scale != 1:
            hidden *= self.spec.embedding_scale
        if given:
            hidden[given.indices] = given.rows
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
