"""Which devices and models the CUDA runners cover. It can be asked without Triton, and before any download."""

from collections.abc import Collection

from warmchat.errors import Unsuitable
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.spec.families import model_spec
from warmchat.models.spec.model import ModelSpec
from warmchat.runners.cuda.toolchain import triton_obstacle
from warmchat.runners.hf.pool import PAGE


def has_kernels(device: str) -> bool:
    return device.startswith("cuda") and not triton_obstacle()


def layers_obstacle(checkpoint: Checkpoint, without: Collection[str]) -> str | None:
    """Why the fused layers cannot run this model on a device that `has_kernels`, or None if they can."""
    if unwanted := sorted({"attention", "layers"}.intersection(without)):
        return f"--without {unwanted[0]}"
    try:
        spec = model_spec(checkpoint.config)
    except Unsuitable as error:
        return str(error)
    if not spec.attentions:
        return "it has no layer with attention"
    return _indexer_obstacle(spec) or _streams_obstacle(spec)


def _indexer_obstacle(spec: ModelSpec) -> str | None:
    """A step's attention items are planned once for all layers, and an indexer's group must lie within a page."""
    if not any(attention.indexer for attention in spec.attentions):
        return None
    for each in spec.attentions:
        if not each.indexer or each.window or each.sees_spans or each.latent or each.kv_from is not None:
            return "it has an indexer beside another kind of attention"
        if PAGE % each.indexer.group:
            return f"its indexer's groups of {each.indexer.group} tokens do not divide a page of {PAGE}"
    return None


def _streams_obstacle(spec: ModelSpec) -> str | None:
    if not spec.streams:
        return "it has n-gram embeddings on a single residual stream" if spec.ngrams else None
    has_expert_norms = any(layer.experts and layer.experts.norms for layer in spec.layers)
    if spec.layer_inputs or spec.takes_deep_embeddings or has_expert_norms:
        return "it has several residual streams, and a part that needs a single one"
    return None
