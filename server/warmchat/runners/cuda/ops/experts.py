"""Chooses each token's experts, and adds up their results."""

import torch
from torch import Tensor

from warmchat.models.spec.feed_forward import ExpertsSpec
from warmchat.runners.cuda import gpu
from warmchat.runners.cuda.kernels import experts as kernels
from warmchat.runners.cuda.ops.matmul import Routing, takes_choices_singly
from warmchat.runners.cuda.ops.sizes import tile_count, width

BLOCK = 1024


def route(
    logits: Tensor, experts: ExpertsSpec, selection_bias: Tensor | None, scales: Tensor, token_items: Tensor
) -> Routing:
    """`scales` multiplies each expert's weight, and `token_items` is the step's field of that name."""
    tokens, options = len(logits), gpu.describe(logits.device).launch_options
    choices = logits.new_empty((tokens, experts.chosen), dtype=torch.int32)
    weights = torch.empty_like(choices, dtype=torch.float32)
    kernels.route[tokens,](
        logits, selection_bias, scales, token_items, choices, weights, logits.stride(0), COUNT=experts.count,
        EXPERTS=width(experts.count), CHOSEN=experts.chosen, NORMALISED=experts.normalised,
        IS_SIGMOID=experts.is_sigmoid, GROUP_SIZE=experts.count // experts.groups,
        GROUPS=width(experts.groups, least=1), CHOSEN_GROUPS=experts.chosen_groups, num_warps=1, **options,
    )  # fmt: skip
    if takes_choices_singly(logits, experts.chosen, experts.count):
        return Routing(experts.count, choices, weights, None, None)
    counts, members = choices.new_empty(experts.count), choices.new_empty((experts.count, tokens))
    kernels.group_by_expert[experts.count,](choices, counts, members, tokens, choices.numel(), BLOCK=BLOCK, **options)
    return Routing(experts.count, choices, weights, counts, members)


def sum_experts(
    results: Tensor, routing: Routing, shared: Tensor | None = None, shared_gates: Tensor | None = None
) -> Tensor:
    """Each token's weighted results, plus the result of the layer's own MLP times the sigmoid of its gate."""
    (tokens, chosen), size = routing.choices.shape, results.shape[1]
    out = results.new_empty((tokens, size))
    kernels.sum_experts[tokens, tile_count(size, BLOCK)](
        results, routing.choices, routing.weights, shared, shared_gates, out,
        0 if shared_gates is None else shared_gates.stride(0),
        CHOSEN=chosen, SIZE=size, BLOCK=BLOCK, **gpu.describe(out.device).launch_options,
    )  # fmt: skip
    return out
