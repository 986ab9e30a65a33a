"""Which devices and models the CUDA runners cover. It can be asked without Triton, and before any download."""

from collections.abc import Collection
from importlib.util import find_spec

from warmchat.errors import Unsuitable
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.spec.families import model_spec


def has_kernels(device: str) -> bool:
    return device.startswith("cuda") and find_spec("triton") is not None


def layers_obstacle(checkpoint: Checkpoint, without: Collection[str]) -> str | None:
    """Why the fused layers cannot run this model on a device that `has_kernels`, or None if they can."""
    if unwanted := sorted({"attention", "layers"}.intersection(without)):
        return f"--without {unwanted[0]}"
    try:
        return None if model_spec(checkpoint.config).attentions else "it has no layer with attention"
    except Unsuitable as error:
        return str(error)
