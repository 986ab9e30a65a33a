"""A layer's n-gram embeddings (see `NgramsSpec`). The host reads them from disk before each step."""

import numpy as np
import torch
from torch import Tensor

from warmchat.models.spec.projections import Projected
from warmchat.models.spec.streams import NgramsSpec
from warmchat.models.weights.ngram_hashes import NgramEmbeddings, ngrams_of
from warmchat.runners.batch import NO_STATE, FlatBatch
from warmchat.runners.cuda.fused.convolution import Convolution, read_taps
from warmchat.runners.cuda.fused.states import StateLayout
from warmchat.runners.cuda.fused.step import StepContext
from warmchat.runners.cuda.fused.weights import Weights
from warmchat.runners.cuda.ops.norms import rms_norm
from warmchat.runners.hf.torch_model import step_sizes
from warmchat.runners.interface import MOST_SPAN_TOKENS

LEAST_SCORE = 1e-6


class NgramLookup:
    """The host's part. A sequence's last few token ids lie in its recurrent state, so every cache tier keeps them."""

    def __init__(self, weights: Weights, spec: NgramsSpec, prefix: str, states: StateLayout) -> None:
        self._spec, self._embed = spec, NgramEmbeddings.read(weights.source, spec, prefix)
        self._state = states.take(spec.length - 1)
        most_tokens = max(step_sizes(str(weights.device))[0], MOST_SPAN_TOKENS)
        self.rows = torch.zeros((most_tokens, spec.width), dtype=weights.dtype, device=weights.device)  # graphs read it

    def __call__(self, batch: FlatBatch, states: Tensor) -> None:
        """Put the batch's embeddings in `rows`, and its token ids in the states that it saves. Waits for the device."""
        kept = self._spec.length - 1
        saved, each = states.view(torch.int32)[:, self._state : self._state + kept], []
        sources = zip(batch.state_sources, saved[batch.state_sources].tolist(), strict=True)
        for segment, first, (source, earlier) in zip(batch.segments, batch.token_starts, sources, strict=True):
            tokens = batch.tokens[first : first + len(segment.tokens)]
            each.append(ngrams_of(tokens, [self._spec.boundary_token] * kept if source == NO_STATE else earlier))
        ngrams, targets = np.concatenate(each), np.array(batch.state_targets)
        self.rows[: len(ngrams)].copy_(torch.from_numpy(self._embed(ngrams)))
        last_tokens = np.ascontiguousarray(ngrams[targets != NO_STATE, kept - 1 :: -1], np.int32)
        saved[targets[targets != NO_STATE].tolist()] = torch.from_numpy(last_tokens).to(saved.device)


class Ngrams:
    """The device's part: a block that takes the streams after `query_gains`, and gives an update for each."""

    def __init__(self, weights: Weights, spec: NgramsSpec, prefix: str, streams: int, states: StateLayout) -> None:
        hidden, self._epsilon = weights.spec.hidden, weights.spec.norm_epsilon
        self.look_up = NgramLookup(weights, spec, prefix, states)
        self._key_value = weights.projection(prefix, [Projected(spec.key_value, (streams + 1) * hidden)], spec.width)
        self._key_gains, self.query_gains, self._convolution_gains = (
            weights.gains(prefix, norm, streams * hidden) for norm in spec.norms
        )
        taps = read_taps(weights, prefix + spec.convolution, streams * hidden, spec.taps, dilation=spec.length)
        self._convolution = Convolution(*taps, states, has_silu=True)

    def __call__(self, step: StepContext, queries: Tensor) -> Tensor:
        tokens, streams, hidden = queries.shape
        projected = self._key_value(self.look_up.rows[:tokens]).view(tokens, streams + 1, hidden)
        keys = rms_norm(projected[:, :streams], self._key_gains, self._epsilon)
        scores = (keys * queries).sum(2, keepdim=True, dtype=torch.float32) * hidden**-0.5
        gates = torch.sigmoid(scores.abs().clamp_min(LEAST_SCORE).sqrt() * scores.sign())
        gated = gates.to(queries.dtype) * projected[:, streams:]
        normed = rms_norm(gated, self._convolution_gains, self._epsilon)
        return gated + self._convolution(step, normed.flatten(1)).view_as(gated)
