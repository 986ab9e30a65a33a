"""A model's forward pass: its embeddings, its layers, and its output head."""

from collections.abc import Callable

from torch import Tensor

from warmchat.models.progress import Progress
from warmchat.runners.cuda.fused.embeddings import look_up
from warmchat.runners.cuda.fused.feed_forward import LayerInputs
from warmchat.runners.cuda.fused.layers import Layers, scaled_logits
from warmchat.runners.cuda.fused.pages import kv_places
from warmchat.runners.cuda.fused.placeholders import Placed, upload_placeholders
from warmchat.runners.cuda.fused.step import StepContext
from warmchat.runners.cuda.fused.weights import Projection, Weights
from warmchat.runners.cuda.ops.attention import KernelAttention
from warmchat.runners.cuda.ops.norms import rms_norm
from warmchat.runners.cuda.ops.recurrent import KernelRecurrence
from warmchat.runners.cuda.steps import Overrides, Rows

Follow = Callable[[StepContext, Tensor, Tensor], None]  # see `FusedHead.follow`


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
        self._layer_inputs = LayerInputs(weights, spec.layer_inputs) if spec.layer_inputs else None
        self.layers = Layers(weights, kv_places(spec), progress)

    def __call__(
        self, attention: KernelAttention, recurrence: KernelRecurrence, overrides: Overrides, follow: Follow | None
    ) -> Rows:
        """With `follow`, the result has hidden states too."""
        tokens, levels = attention.fields.tokens, upload_placeholders(overrides, self.device, self.dtype)
        given, deep = levels[0] if levels else None, levels[1:]
        if deep and not self.spec.takes_deep_embeddings:
            raise ValueError("this model takes one row for each placeholder, but got several")
        embedded = self.embed(tokens, given)
        layer_inputs = self._layer_inputs(tokens, embedded, given and given.indices) if self._layer_inputs else None
        step = self.layers.begin(attention, recurrence, embedded.clone() if follow else embedded, layer_inputs)
        normed = self.layers(step, deep)
        if follow:
            follow(step, embedded, normed)
        hidden = self.layers.wanted(step, normed)
        return Rows(self.logits(hidden), hidden if follow else None)

    def embed(self, tokens: Tensor, given: Placed | None = None) -> Tensor:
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

    def logits(self, hidden: Tensor) -> Tensor:
        return scaled_logits(self._head(hidden), self.spec)
