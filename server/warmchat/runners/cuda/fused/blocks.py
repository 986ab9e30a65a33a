"""Builds a layer as a list of blocks, each of which reads the residual streams and adds to them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from warmchat.models.spec.model import AttentionSpec
from warmchat.models.spec.recurrent import ShortConvSpec
from warmchat.runners.cuda.fused.attention import Attention
from warmchat.runners.cuda.fused.feed_forward import Experts, LayerInputMlp, Mlp
from warmchat.runners.cuda.fused.latent_attention import LatentAttention
from warmchat.runners.cuda.fused.ngrams import Ngrams
from warmchat.runners.cuda.fused.recurrent import MatrixState, ShortConv
from warmchat.runners.cuda.fused.states import StateLayout
from warmchat.runners.cuda.fused.step import StepContext
from warmchat.runners.cuda.fused.streams import HyperConnection
from warmchat.runners.cuda.fused.weights import Weights
from warmchat.runners.cuda.ops.norms import Update

Compute = Callable[[StepContext, Tensor], Tensor]


@dataclass(frozen=True, slots=True)
class Block:
    compute: Compute
    gain_before: Tensor | None  # of the norm of its input
    update: Update  # how its output joins the streams; this has no values yet
    connection: HyperConnection | None = None

    def __call__(self, step: StepContext, normed: Tensor) -> Update:
        inputs, gates = self.connection(normed) if self.connection else (normed, None)
        return self.update._replace(values=self.compute(step, inputs), gates=gates)


def layer_blocks(weights: Weights, index: int, kv_places: Mapping[int, int], states: StateLayout) -> list[Block]:
    spec, blocks = weights.spec, list(_blocks(weights, index, kv_places, states))
    if name := spec.layers[index].output_scale:
        scale = float(weights.vector(spec.layer_prefix(index) + name, 1))
        blocks[-1] = replace(blocks[-1], update=blocks[-1].update._replace(sum_scale=scale))
    return blocks


def _blocks(weights: Weights, index: int, kv_places: Mapping[int, int], states: StateLayout) -> Iterator[Block]:
    spec = weights.spec
    layer, prefix, streams = spec.layers[index], spec.layer_prefix(index), spec.streams

    def block(compute: Compute, norm_before: str | None, norm_after: str | None, module: str | None = None) -> Block:
        """`module` is its hyper-connection, which takes the place of the norm before it."""
        update = Update(
            None, weights.stream_gains(prefix, norm_after), spec.residual_scale, 1.0, layer.norms.after_epsilon
        )
        if not (streams and module):
            return Block(compute, weights.stream_gains(prefix, norm_before), update)
        connection = HyperConnection(weights, streams, prefix + module, injects=True)
        return Block(compute, connection.gains, update, connection)

    before_mixer, before_mlp = (streams.before_mixer, streams.before_mlp) if streams else (None, None)
    if layer.ngrams and streams:
        ngrams = Ngrams(weights, layer.ngrams, prefix, streams.count, states)
        yield Block(ngrams, ngrams.query_gains, Update(None))
    if mixer := _mixer(weights, index, kv_places, states):
        yield block(mixer, layer.norms.before_attention, layer.norms.after_attention, before_mixer)
    mlp = Mlp(weights, layer.mlp, prefix) if layer.mlp else None
    if feed_forward := Experts(weights, layer.experts, mlp, prefix) if layer.experts else mlp:
        yield block(feed_forward, layer.norms.before_mlp, layer.norms.after_mlp, before_mlp)
    if inputs := spec.layer_inputs:
        yield block(LayerInputMlp(weights, inputs, index), None, inputs.norm)


def _mixer(weights: Weights, index: int, kv_places: Mapping[int, int], states: StateLayout) -> Compute | None:
    spec = weights.spec
    mixer, prefix = spec.layers[index].mixer, spec.layer_prefix(index)
    if mixer is None:
        return None
    if isinstance(mixer, AttentionSpec):
        if mixer.latent:
            return LatentAttention(weights, mixer, mixer.latent, index, kv_places[index])
        return Attention(weights, mixer, index, kv_places[index], states)
    if isinstance(mixer, ShortConvSpec):
        return ShortConv(weights, mixer, prefix, states)
    return MatrixState(weights, mixer, prefix, states)
