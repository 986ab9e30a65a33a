"""Measures what each matrix is multiplied by, for `int4` on a model that has no spec to list its matrices."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warmchat.models.checkpoint import Checkpoint
from warmchat.models.progress import Progress
from warmchat.models.quantise.calibration import MAX_SEQUENCE_LENGTH, STAGE, calibration_tokens, input_hessian
from warmchat.runners.hf.quantised.matrices import in_whole_blocks
from warmchat.runners.hf.quantised.weight import Weight


def measure_hessians(
    checkpoint: Checkpoint, model: Any, weights: Mapping[str, Weight], progress: Progress
) -> dict[str, Tensor]:
    """One for each of `weights`. For experts, and for a matrix that is not reached, all inputs count alike."""
    hessians: dict[str, Tensor] = {}

    def multiply(name: str, inputs: Tensor) -> Tensor:
        hessians[name] = input_hessian(in_whole_blocks(inputs))
        progress(STAGE, len(hessians), len(linear))
        if name == checkpoint.skeleton.head:  # its logits would be large, and are of no use
            raise _ReachedHead
        floats = weights[name].read()
        return inputs @ (floats if weights[name].is_transposed else floats.T)

    linear = weights.keys() - checkpoint.skeleton.experts
    for name in linear:
        weights[name].product = partial(multiply, name)
    vocabulary = model.config.get_text_config().vocab_size
    sequences = calibration_tokens(checkpoint, vocabulary, checkpoint.context or MAX_SEQUENCE_LENGTH)
    with torch.inference_mode(), suppress(_ReachedHead):
        model(torch.tensor(sequences), use_cache=False)
    for name, weight in weights.items():
        weight.product = None
        if name not in hessians:
            inputs = weight.shape[-2 if weight.is_transposed else -1]
            hessians[name] = input_hessian(in_whole_blocks(torch.eye(inputs)))
    return hessians


class _ReachedHead(Exception):
    """Ends the forward pass."""
