"""Which models the fused runner covers on this machine. It can be asked before any weights are downloaded."""

from typing import Any

from warmchat.errors import Unsuitable
from warmchat.models.families import model_spec
from warmchat.models.spec import ModelSpec
from warmchat.models.weight_format import INT8
from warmchat.runners.cpu.kernels import target

HEAD_MULTIPLE = 32  # one panel on AVX-512, and asked of every CPU, so that a model gets the same runner on all


def fused_spec(config: Any) -> ModelSpec:
    """Describe the text model that has this transformers config. Raises `Unsuitable` unless the kernels can run it."""
    if reason := target.unsupported_reason():
        raise Unsuitable(reason)
    spec = model_spec(config)
    widths = [spec.hidden, spec.heads * spec.head_size, *(layer.mlp.width for layer in spec.layers)]
    head_sizes = [spec.head_size, *(2 * len(rope.frequencies) for rope in spec.ropes)]
    if any(width % INT8.block for width in widths) or any(size % HEAD_MULTIPLE for size in head_sizes):
        raise Unsuitable(
            f"the fused kernels need widths in multiples of {INT8.block}, and heads in multiples of {HEAD_MULTIPLE}"
        )
    return spec


def fused_obstacle(config: Any) -> str | None:
    """Why the fused runner cannot run this model, or None if it can."""
    try:
        fused_spec(config)
    except Unsuitable as error:
        return str(error)
    return None
