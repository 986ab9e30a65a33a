"""A draft head's forward passes on the fused layers. `models/spec/draft_head.py` says what a head computes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from warmchat.models.progress import Progress
from warmchat.models.spec import draft_head as names
from warmchat.models.spec.draft_head import AssistantSpec
from warmchat.runners.cuda.fused.layers import Layers, scaled_logits
from warmchat.runners.cuda.fused.model import FusedModel
from warmchat.runners.cuda.fused.pages import kv_layers, kv_places
from warmchat.runners.cuda.fused.states import StateLayout
from warmchat.runners.cuda.fused.step import StepContext
from warmchat.runners.cuda.fused.weights import Weights
from warmchat.runners.cuda.layout import FIRST_KEY, ITEM_FIELDS
from warmchat.runners.cuda.ops.attention import KernelAttention
from warmchat.runners.cuda.ops.norms import rms_norm
from warmchat.runners.cuda.ops.recurrent import KernelRecurrence
from warmchat.runners.cuda.steps import Rows
from warmchat.runners.interface import HeadInput, Segment


class FusedHead(ABC):
    def __init__(self, weights: Weights, target: FusedModel, places: Mapping[int, int], progress: Progress) -> None:
        """`places` says where the KV of each of its layers lies in the target's pages."""
        self.spec, self._target = weights.spec, target
        self._input = weights.linear("", names.INPUT_PROJECTION, 2 * target.spec.hidden, self.spec.hidden)
        self._layers = Layers(weights, places, progress)
        self.states = StateLayout(target.layers.state_floats)  # the target's, and then its own

    @abstractmethod
    def follow(self, step: StepContext, embedded: Tensor, hidden: Tensor) -> None:
        """Take in a step of the target's, with each token's embedding and last hidden state."""

    @abstractmethod
    def segment(self, given: HeadInput) -> Segment:
        """One sequence's part of a draft step."""

    @abstractmethod
    def draft(self, attention: KernelAttention, recurrence: KernelRecurrence, hidden: Tensor) -> Rows:
        """A draft step, from the hidden state that comes before each token."""


class MtpHead(FusedHead):
    """Its KV lies in the target's pages, and the hidden state that its next KV needs ends the recurrent state."""

    def __init__(self, weights: Weights, target: FusedModel, progress: Progress) -> None:
        super().__init__(weights, target, {0: len(kv_layers(target.spec))}, progress)
        size = self.spec.hidden
        self._gains = [weights.gains("", norm, size) for norm in (names.EMBEDDING_NORM, names.HIDDEN_NORM)]
        # A convolution with these taps gives each token the state of the one before, and saves the last in a slot.
        self._delay = torch.zeros((3, size), dtype=torch.float32, device=weights.device)
        self._delay[0] = 1
        self._state = self.states.take(size)

    def follow(self, step: StepContext, embedded: Tensor, hidden: Tensor) -> None:
        earlier = step.recurrence.convolve(self._state, hidden, self._delay)
        self._layers.write_first_kv(self._begin(step.attention, step.recurrence, embedded, earlier))

    def segment(self, given: HeadInput) -> Segment:
        position = given.computed + given.drafted
        return Segment([given.token], position, given.pages, 1, given.rope_variant, rope_offset=given.rope_offset)

    def draft(self, attention: KernelAttention, recurrence: KernelRecurrence, hidden: Tensor) -> Rows:
        # Position 0 is not attended to, as no hidden state comes before the first token.
        attention.fields.items.view(-1, ITEM_FIELDS)[:, FIRST_KEY].clamp_(min=1)
        hidden = self._layers(self._begin(attention, recurrence, self._target.embed(attention.fields.tokens), hidden))
        return Rows(self._target.logits(hidden), hidden)

    def _begin(self, attention: KernelAttention, recurrence: KernelRecurrence, *halves: Tensor) -> StepContext:
        normed = [
            rms_norm(half, gains, self.spec.norm_epsilon) for half, gains in zip(halves, self._gains, strict=True)
        ]
        return self._layers.begin(attention, recurrence, self._input(torch.cat(normed, dim=1)))


class AssistantHead(FusedHead):
    """It writes no KV. Every draft token has the position of the newest token, and sees all those before that."""

    def __init__(self, weights: Weights, target: FusedModel, progress: Progress) -> None:
        spec, head, places = weights.spec, weights.spec.draft_head, kv_places(target.spec)
        assert isinstance(head, AssistantSpec)
        super().__init__(weights, target, dict(enumerate(places[layer] for layer in head.target_layers)), progress)
        self._output = weights.linear("", names.OUTPUT_PROJECTION, spec.hidden, head.target_hidden)
        self._head = weights.linear("", spec.head, spec.hidden, spec.vocabulary)
        self._chosen_clusters = head.chosen_clusters
        self._centroids = weights.linear("", names.CENTROIDS, spec.hidden, head.clusters) if head.clusters else None
        if head.clusters:
            self._token_rows = weights.vector(names.TOKEN_ORDER, spec.vocabulary).argsort()

    def follow(self, step: StepContext, embedded: Tensor, hidden: Tensor) -> None:
        pass

    def segment(self, given: HeadInput) -> Segment:
        segment = Segment([given.token], given.computed - 1, given.pages, 1, given.rope_variant, read_only=True)
        return replace(segment, rope_offset=given.rope_offset + 1)

    def draft(self, attention: KernelAttention, recurrence: KernelRecurrence, hidden: Tensor) -> Rows:
        inputs = self._input(torch.cat([self._target.embed(attention.fields.tokens), hidden], dim=1))
        hidden = self._layers(self._layers.begin(attention, recurrence, inputs))
        logits = scaled_logits(self._head(hidden), self.spec)
        if self._centroids:
            logits = self._in_best_clusters(logits, self._centroids(hidden))
        return Rows(logits, self._output(hidden))

    def _in_best_clusters(self, logits: Tensor, scores: Tensor) -> Tensor:
        """Mask the other clusters. `logits` come with each cluster's tokens together, and leave in the order of ids."""
        masks = torch.full_like(scores, -torch.inf).scatter_(1, scores.topk(self._chosen_clusters).indices, 0)
        return (logits.view(*scores.shape, -1) + masks[..., None]).flatten(1).index_select(1, self._token_rows)
