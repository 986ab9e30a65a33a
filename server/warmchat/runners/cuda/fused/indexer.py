"""The indexer of a layer's sparse attention, which chooses the keys that each token reads."""

import torch
from torch import Tensor

from warmchat.models.spec.attention_parts import IndexerSpec
from warmchat.models.spec.model import RopeSpec
from warmchat.runners.cuda.fused.convolution import Convolution
from warmchat.runners.cuda.fused.states import StateLayout
from warmchat.runners.cuda.fused.step import StepContext
from warmchat.runners.cuda.fused.weights import Weights
from warmchat.runners.cuda.ops.attention import ChosenKeys, HeadNorm
from warmchat.runners.cuda.ops.indexer import choose_keys, write_group_keys


class Indexer:
    """The pages hold one key for each whole group. The tokens of an unfinished group wait in the recurrent state."""

    def __init__(
        self, weights: Weights, spec: IndexerSpec, rope: RopeSpec | None, prefix: str, index: int, states: StateLayout
    ) -> None:
        """`index` is its place in `Pool.index_keys`."""
        self._spec, self._index, self._epsilon = spec, index, weights.spec.norm_epsilon
        query_gains, self._key_gains = (weights.gains(prefix, norm, spec.size) for norm in spec.norms)
        self._query_norm = HeadNorm("head", query_gains.repeat(spec.heads, 1), self._epsilon)
        # Over a token's key and rotation, these taps give the last `group` tokens' mean key and their first rotation.
        taps = query_gains.new_zeros((spec.group, spec.size + (2 * len(rope.frequencies) if rope else 0)))
        taps[:, : spec.size], taps[0, spec.size :] = 1 / spec.group, 1
        self._pooling = Convolution(taps, None, states, has_silu=False)

    def __call__(self, step: StepContext, projected: Tensor, rotations: Tensor | None) -> ChosenKeys:
        queries, keys = projected[:, : -self._spec.size], projected[:, -self._spec.size :]
        groups = self._pooling(step, keys if rotations is None else torch.cat([keys, rotations], dim=1))
        write_group_keys(step.attention, self._index, groups, self._key_gains, self._epsilon)
        queries = step.attention.rope_index_queries(self._index, queries, rotations, self._query_norm)
        return choose_keys(step.attention, self._index, self._spec, queries)
