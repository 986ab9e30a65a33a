"""Chooses the groups of tokens that each query sees (see `IndexerSpec`).

A full group's key lies in the page of its tokens. The group that is not full yet is part of the recurrent state.
"""

import numpy as np

from warmchat.runners.batch import NO_STATE
from warmchat.runners.cpu.kernels.heads import rotate
from warmchat.runners.cpu.kernels.jit import kernel
from warmchat.runners.cpu.kernels.layout import Batch, Floats, Model, Scratch
from warmchat.runners.cpu.kernels.norms import rms_norm
from warmchat.runners.cpu.kernels.operations import Operation
from warmchat.runners.cpu.kernels.target import LANES, PAGE
from warmchat.runners.cpu.kernels.vector import (
    add,
    fma,
    load,
    load_halves,
    multiply,
    splat,
    store,
    store_halves,
    sum_lanes,
)

SCORED_GROUPS = 256  # in one SCORE_GROUPS task


@kernel
def _copy(source: Floats, out: Floats, count: int) -> None:
    for i in range(0, count, LANES):
        store(out, i, load(source, i))


@kernel
def pool_keys(op: Operation, model: Model, batch: Batch, scratch: Scratch, segment: int, private: Floats) -> None:
    """Finish a segment's queries in place, and write the key of each group that it fills.

    The state is the mean of the open group's keys so far, and then the rotation of that group's first token.
    """
    size, group, half = op["key_size"], op["group"], op["rotated"] // 2
    state_size, source = size + 2 * half, batch.state_sources[segment]
    if source != NO_STATE:
        _copy(model.states[source, op["state"] :], private, state_size)
    for token in range(batch.segment_starts[segment], batch.segment_starts[segment + 1]):
        row, rotation = (
            scratch.product[token * op["result_width"] + op["queries_at"] :],
            scratch.rotations[op["rope"], token],
        )
        for at in range(0, op["heads"] * size, size):
            rms_norm(op, model, op["vector"], size, row, at, row, at)
            rotate(row, at, rotation, half)

        place, slot, target = batch.index_places[token, 0] % group, batch.slots[token], batch.state_targets[token]
        if place == 0:
            _copy(rotation, private[size:], 2 * half)
        for i in range(0, size, LANES):
            share = multiply(load(row, op["heads"] * size + i), splat(1 / group))
            store(private, i, add(load(private, i), share) if place else share)
        if target != NO_STATE:
            _copy(private, model.states[target, op["state"] :], state_size)
        if place == group - 1 and slot >= 0:
            rms_norm(op, model, op["vector"] + size, size, private, 0, private, 0)
            rotate(private, 0, private[size:], half)
            key = model.pool[slot // PAGE, op["kv_start"] + slot % PAGE // group * size :]
            for i in range(0, size, LANES):
                store_halves(key, i, load(private, i))


@kernel
def count_scoring_tasks(batch: Batch) -> int:
    tokens, groups = batch.index_scores.shape
    return int(tokens * ((groups + SCORED_GROUPS - 1) // SCORED_GROUPS))


@kernel
def score_groups(op: Operation, model: Model, batch: Batch, scratch: Scratch, task: int) -> None:
    """Some groups for one token. The scores lack a constant factor, which changes no choice."""
    part, token = divmod(task, len(batch.slots))
    size, in_page, groups = op["key_size"], PAGE // op["group"], (batch.index_places[token, 0] + 1) // op["group"]
    if groups <= op["chosen"]:
        return
    queries, pages = (
        scratch.product[token * op["result_width"] + op["queries_at"] :],
        batch.pages[batch.index_places[token, 1] :],
    )
    pool, last = model.pool[0, op["kv_start"] :], (op["heads"] - 1) * size
    for group in range(part * SCORED_GROUPS, min((part + 1) * SCORED_GROUPS, groups)):
        key, score = pages[group // in_page] + group % in_page * size, np.float32(0)
        for first in range(0, last + 1, 2 * size):  # two heads share each read of the key
            second, left, right = min(first + size, last), splat(0.0), splat(0.0)
            for i in range(0, size, LANES):
                values = load_halves(pool, key + i)
                left, right = fma(load(queries, first + i), values, left), fma(load(queries, second + i), values, right)
            score += _rectified(sum_lanes(left)) + (_rectified(sum_lanes(right)) if second > first else np.float32(0))
        batch.index_scores[token, group] = score


@kernel
def _rectified(value: np.float32) -> np.float32:
    """Never NaN, so that scores can always be ranked."""
    return value if value > 0 else np.float32(0)


@kernel
def _count_from(scores: Floats, count: int, least: np.float32) -> int:
    found = np.int32(0)
    for index in range(count):
        found += np.int32(scores[index] >= least)
    return int(found)


@kernel
def choose_groups(op: Operation, batch: Batch, scratch: Scratch, token: int) -> None:
    """List the chosen groups in their own order, and then the open one. Of equal scores, the earliest are chosen."""
    position, pages = batch.index_places[token, 0], batch.pages[batch.index_places[token, 1] :]
    size, groups, pieces = op["group"], (position + 1) // op["group"], scratch.chosen_groups[token]
    scores, is_sparse = batch.index_scores[token], groups > op["chosen"]
    least, ties = np.float32(0), 0
    if is_sparse:
        bits = 0  # of the lowest chosen score; floats that are not negative have the order of their bits
        for bit in range(30, -1, -1):
            if _count_from(scores, groups, np.int32(bits | 1 << bit).view(np.float32)) >= op["chosen"]:
                bits |= 1 << bit
        least = np.int32(bits).view(np.float32)
        ties = op["chosen"] - _count_from(scores, groups, np.int32(bits + 1).view(np.float32))
    count = 0
    for group in range(position // size + 1):
        if is_sparse and group < groups:
            if scores[group] < least or (scores[group] == least and ties == 0):
                continue
            ties -= int(scores[group] == least)
        pieces[count], count = pages[group * size // PAGE] + group * size % PAGE, count + 1
    for index in range(count, count + -count % (PAGE // size)):  # attention reads whole pages
        pieces[index] = pieces[0]
