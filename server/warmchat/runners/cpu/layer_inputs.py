"""Works out `Batch.layer_inputs`: what a step's layers take for each token, besides the residual stream."""

import numpy as np

from warmchat.models.weights.ngram_hashes import ngrams_of
from warmchat.runners.batch import NO_STATE, FlatBatch
from warmchat.runners.cpu.kernels.layout import Floats
from warmchat.runners.cpu.packed_model import PackedModel


def layer_inputs(packed: PackedModel, flat: FlatBatch, states: Floats) -> Floats | None:
    spec = packed.spec
    if packed.layer_inputs and (inputs := spec.layer_inputs):
        tokens = [inputs.padding_token if at in flat.embeddings else token for at, token in enumerate(flat.tokens)]
        return packed.layer_inputs.rows(tokens) * np.float32(inputs.width**0.5)
    if packed.ngram_embeddings:
        return _ngram_embeddings(packed, flat, states)
    return _deep_embeddings(flat) if spec.takes_deep_embeddings else None


def _ngram_embeddings(packed: PackedModel, flat: FlatBatch, states: Floats) -> Floats:
    """A recurrent state begins with the last few tokens, which this reads and writes."""
    ngrams = packed.spec.ngrams[0]
    histories, at_start = states[:, : ngrams.length - 1], [ngrams.boundary_token] * (ngrams.length - 1)
    rows = np.concatenate(
        [
            ngrams_of(segment.tokens, at_start if source == NO_STATE else histories[source].tolist())
            for segment, source in zip(flat.segments, flat.state_sources, strict=True)
        ]
    )
    for row, target in zip(rows, flat.state_targets, strict=True):
        if target != NO_STATE:
            histories[target] = row[-2::-1]
    return np.hstack([look_up(rows) for look_up in packed.ngram_embeddings])


def _deep_embeddings(flat: FlatBatch) -> Floats | None:
    deep = {index: rows[1:].ravel() for index, rows in flat.embeddings.items() if rows.ndim == 2}
    if not deep:
        return None
    inputs = np.zeros((len(flat.tokens), max(map(len, deep.values()))), np.float32)
    for index, values in deep.items():
        inputs[index, : len(values)] = values
    return inputs
