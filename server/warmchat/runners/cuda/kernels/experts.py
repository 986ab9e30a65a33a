"""Routing for a mixture of experts. A choice is one of a token's experts, numbered `token * CHOSEN + rank`."""

import triton
import triton.language as tl

from warmchat.runners.cuda.kernels.attention import TOKEN_FIELDS
from warmchat.runners.cuda.kernels.launch import wait_for_inputs

LARGEST_SCORE = tl.constexpr(1e30)


@triton.jit
def _ranks(scores: tl.tensor, CHOSEN: tl.constexpr) -> tl.tensor:
    """The rank of each of the CHOSEN best scores, and CHOSEN for the others."""
    each, ranks = tl.arange(0, scores.shape[0]), tl.full(scores.shape, CHOSEN, tl.int32)
    for rank in range(CHOSEN):
        best = tl.argmax(tl.where(ranks == CHOSEN, scores, float("-inf")), 0)
        ranks = tl.where(each == best, rank, ranks)
    return ranks


@triton.jit
def _is_in_best_groups(scores: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, CHOSEN: tl.constexpr) -> tl.tensor:
    """A group is SIZE neighbouring experts, and its score is the sum of its two best."""
    each = tl.arange(0, scores.shape[0])[None, :]
    is_member = each // SIZE == tl.arange(0, GROUPS)[:, None]
    members = tl.where(is_member, scores[None, :], float("-inf"))
    second = tl.max(tl.where(each == tl.argmax(members, 1)[:, None], float("-inf"), members), 1)
    is_chosen = _ranks(tl.max(members, 1) + second, CHOSEN) < CHOSEN
    return tl.max((is_member & is_chosen[:, None]).to(tl.int32), 0) > 0


@triton.jit
def route(
    logits: tl.tensor,  # [token, expert], with the stride given
    selection_bias: tl.tensor,  # [expert], or None
    scales: tl.tensor,  # [expert]
    token_items: tl.tensor,  # a padding token has no items, and chooses -1
    choices: tl.tensor,  # [token, CHOSEN]
    weights: tl.tensor,
    stride: tl.tensor,
    COUNT: tl.constexpr,
    EXPERTS: tl.constexpr,  # COUNT, rounded up to a power of two
    CHOSEN: tl.constexpr,
    NORMALISED: tl.constexpr,
    IS_SIGMOID: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,  # rounded up to a power of two
    CHOSEN_GROUPS: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    wait_for_inputs(EARLY_LAUNCH)
    token, each = tl.program_id(0), tl.arange(0, EXPERTS)
    exists = each < COUNT
    scores = tl.load(logits + token * stride + each, exists, other=float("-inf")).to(tl.float32)
    if IS_SIGMOID:
        shares = tl.sigmoid(scores)
        scores = shares
    else:
        shares = tl.exp(scores - tl.max(scores, 0))
        shares /= tl.sum(shares, 0)
    if selection_bias is not None:
        scores = shares + tl.load(selection_bias + each, exists, other=0.0)
    # Even a token whose logits are not finite must choose experts that exist, each once.
    scores = tl.where(exists, tl.where(tl.abs(scores) < LARGEST_SCORE, scores, 0.0), float("-inf"))
    if CHOSEN_GROUPS * GROUP_SIZE < COUNT:
        is_candidate = _is_in_best_groups(scores, GROUP_SIZE, GROUPS, CHOSEN_GROUPS)
        scores = tl.where(is_candidate, scores, tl.minimum(scores, -LARGEST_SCORE))
    ranks = _ranks(scores, CHOSEN)
    is_chosen = ranks < CHOSEN
    if NORMALISED:
        shares /= tl.sum(tl.where(is_chosen, shares, 0.0), 0) + 1e-20
    is_real = tl.load(token_items + token * TOKEN_FIELDS + 1) > 0
    tl.store(choices + token * CHOSEN + ranks, tl.where(is_real, each, -1), is_chosen)
    tl.store(weights + token * CHOSEN + ranks, shares * tl.load(scales + each, exists, other=0.0), is_chosen)


@triton.jit(do_not_specialize=["tokens", "choice_count"])
def group_by_expert(
    choices: tl.tensor,
    counts: tl.tensor,  # [expert]: how many choices fell on it
    members: tl.tensor,  # [expert, token]: those choices
    tokens: tl.tensor,
    choice_count: tl.tensor,
    BLOCK: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    wait_for_inputs(EARLY_LAUNCH)
    expert, count = tl.program_id(0), 0
    for first in range(0, choice_count, BLOCK):
        each = first + tl.arange(0, BLOCK)
        is_member = tl.load(choices + each, each < choice_count, other=-1) == expert
        tl.store(members + expert * tokens + count + tl.cumsum(is_member.to(tl.int32), 0) - 1, each, is_member)
        count += tl.sum(is_member.to(tl.int32), 0)
    tl.store(counts + expert, count)


@triton.jit
def sum_experts(
    results: tl.tensor,  # [choice, SIZE]
    choices: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,  # [token, SIZE]: the result of the layer's own MLP, or None
    shared_gates: tl.tensor,  # [token], with the stride given, or None
    out: tl.tensor,
    gate_stride: tl.tensor,
    CHOSEN: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    wait_for_inputs(EARLY_LAUNCH)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    if shared is not None:
        total = tl.load(shared + token * SIZE + columns, columns < SIZE, other=0.0).to(tl.float32)
    if shared_gates is not None:
        total *= tl.sigmoid(tl.load(shared_gates + token * gate_stride).to(tl.float32))
    for rank in tl.static_range(CHOSEN):
        choice = token * CHOSEN + rank
        is_result = (columns < SIZE) & (tl.load(choices + choice) >= 0)
        result = tl.load(results + choice * SIZE + columns, is_result, other=0.0).to(tl.float32)
        total += result * tl.load(weights + choice)
    tl.store(out + token * SIZE + columns, total.to(out.dtype.element_ty), columns < SIZE)
