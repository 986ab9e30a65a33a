"""Which models the fused runner covers on this machine. It can be asked before any weights are downloaded."""

from typing import Any

from warmchat.errors import Unsuitable
from warmchat.models.quantise.weight_format import INT8
from warmchat.models.spec.families import model_spec
from warmchat.models.spec.model import ModelSpec
from warmchat.models.spec.recurrent import ShortConvSpec
from warmchat.runners.cpu.kernels import target

HEAD_MULTIPLE = 16  # one vector on AVX-512, and asked of every CPU, so that a model gets the same runner on all


def fused_spec(config: Any) -> ModelSpec:
    """Describe the text model that has this transformers config. Raises `Unsuitable` unless the kernels can run it."""
    if reason := target.unsupported_reason():
        raise Unsuitable(reason)
    check_covered(spec := model_spec(config))
    return spec


def check_covered(spec: ModelSpec) -> None:
    if not spec.attentions:
        raise Unsuitable("the fused kernels need at least one layer with attention")
    indexers = [each.indexer for each in spec.attentions if each.indexer]
    if any(target.PAGE % each.group for each in indexers):
        raise Unsuitable(f"the fused kernels need an indexer's groups of tokens to divide {target.PAGE}")
    widths = [spec.hidden, *map(spec.mixer_width, spec.layers)]
    widths += [block.width for layer in spec.layers for block in (layer.mlp, layer.experts) if block]
    widths += [spec.layer_inputs.width] if spec.layer_inputs else []
    head_sizes = [spec.kv_shape(attention)[1] for attention in spec.attentions]
    head_sizes += [2 * len(rope.frequencies) for rope in spec.ropes]
    widths += [spec.streams.rank, *(each.width for each in spec.ngrams)] if spec.streams else []
    head_sizes += [each.size for each in indexers]
    for latent in (each.latent for each in spec.attentions if each.latent):
        widths += [latent.rank, latent.query_rank or 0, latent.plain_size, 2 * latent.value_size]
    for mixer in spec.recurrent_mixers:
        head_sizes += [] if isinstance(mixer, ShortConvSpec) else [mixer.key_size, mixer.value_size]
    if any(width % INT8.block for width in widths) or any(size % HEAD_MULTIPLE for size in head_sizes):
        raise Unsuitable(
            f"the fused kernels need widths in multiples of {INT8.block}, and heads in multiples of {HEAD_MULTIPLE}"
        )


def fused_obstacle(config: Any) -> str | None:
    """Why the fused runner cannot run this model, or None if it can."""
    try:
        fused_spec(config)
    except Unsuitable as error:
        return str(error)
    return None
