"""A mixture of experts. The batch's tokens are grouped by expert, so that each chosen expert is read once.

A token's results are summed in the order of its own choices, whatever else the batch holds.
"""

import math

import numpy as np

from warmchat.runners.cpu.kernels.activations import gelu_tanh, silu
from warmchat.runners.cpu.kernels.jit import kernel
from warmchat.runners.cpu.kernels.layout import EXPERT, FIRST_ROW, ROW_COUNT, Batch, Floats, Model, Scratch
from warmchat.runners.cpu.kernels.matmul import multiply_tile, set_input
from warmchat.runners.cpu.kernels.norms import rms_norm
from warmchat.runners.cpu.kernels.operations import ABSENT, SILU, STORE, Operation
from warmchat.runners.cpu.kernels.target import LANES, MATMUL_ROWS, PANEL
from warmchat.runners.cpu.kernels.vector import fma, load, multiply, splat, store


@kernel
def count_groups(op: Operation, tokens: int) -> int:
    """The most experts that the batch can choose. Every thread must know a phase's tasks before the router has run."""
    return int(min(op["experts"], tokens * op["chosen"]))


@kernel
def route(op: Operation, scratch: Scratch, token: int) -> None:
    """Choose a token's experts from the router's logits, the likeliest first."""
    logits, chosen = scratch.product[token * op["result_width"] :], op["chosen"]
    choices, weights = scratch.choices[token], scratch.choice_weights[token]
    top, total = logits[0], 0.0
    for expert in range(op["experts"]):
        top = max(top, logits[expert])
    if not op["normalised"]:
        for expert in range(op["experts"]):
            total += math.exp(logits[expert] - top)
    for rank in range(chosen):
        best, best_logit = rank, -np.inf
        for expert in range(op["experts"]):
            if logits[expert] > best_logit:
                best, best_logit = expert, logits[expert]
        choices[rank], weights[rank] = best, math.exp(logits[best] - top)
        logits[best] = -np.inf
        if op["normalised"]:
            total += weights[rank]
    for rank in range(chosen):
        weights[rank] /= total
    weights[chosen] = 1.0 if op["gates_at"] == ABSENT else 1 / (1 + math.exp(-logits[op["gates_at"]]))


@kernel
def group_by_expert(op: Operation, scratch: Scratch, tokens: int) -> None:
    """Give each choice a row of the experts' input, and replace it by that. An expert's rows start a tile."""
    next_rows, groups, slots = scratch.expert_rows, scratch.groups, count_groups(op, tokens)
    for expert in range(op["experts"]):
        next_rows[expert] = 0
    active = 0
    for token in range(tokens):
        for rank in range(op["chosen"]):
            choice = scratch.choices[token, rank]
            if next_rows[choice] == 0:
                active += 1
            next_rows[choice] += 1
    for slot in range(slots):
        groups[slot, ROW_COUNT] = 0
    row = placed = 0
    for expert in range(op["experts"]):
        count = next_rows[expert]
        if count > 0:
            slot = placed * slots // active  # spread out, as each thread starts on an equal range
            groups[slot, EXPERT], groups[slot, FIRST_ROW], groups[slot, ROW_COUNT] = expert, row, count
            next_rows[expert] = row
            row, placed = row + count + -count % MATMUL_ROWS, placed + 1
    for token in range(tokens):
        for rank in range(op["chosen"]):
            choice = scratch.choices[token, rank]
            scratch.choices[token, rank] = next_rows[choice]
            next_rows[choice] += 1


@kernel
def norm_for_experts(op: Operation, model: Model, batch: Batch, scratch: Scratch, token: int, private: Floats) -> None:
    rms_norm(model, op["vector"], op["inputs"], batch.hidden, token * op["inputs"], private, 0)
    for rank in range(op["chosen"]):
        set_input(op, model, scratch, scratch.choices[token, rank], private, private)


@kernel
def quantise_for_experts(op: Operation, model: Model, scratch: Scratch, task: int, private: Floats) -> None:
    row = scratch.choices[task // op["chosen"], task % op["chosen"]]
    set_input(op, model, scratch, row, scratch.expert_product[row * op["inputs"] :], private)


@kernel
def multiply_expert_panel(op: Operation, model: Model, scratch: Scratch, task: int, tile: Floats) -> None:
    """With an activation as its epilogue, an expert's panels are its gate's and its up projection's in turn."""
    panels = op["outputs"] // PANEL
    group, panel = scratch.groups[task // panels], task % panels
    end, index = group[FIRST_ROW] + group[ROW_COUNT], group[EXPERT] * panels + panel
    gates = tile[MATMUL_ROWS * PANEL :]
    for row in range(group[FIRST_ROW], end, MATMUL_ROWS):
        height = min(MATMUL_ROWS, end - row)
        if op["epilogue"] == STORE:
            multiply_tile(op, model, scratch, index, row, height, tile)
        else:
            multiply_tile(op, model, scratch, 2 * index, row, height, gates)
            multiply_tile(op, model, scratch, 2 * index + 1, row, height, tile)
        for i in range(0, height * PANEL, LANES):
            result = load(tile, i)
            if op["epilogue"] != STORE:
                result = multiply(result, silu(load(gates, i)) if op["epilogue"] == SILU else gelu_tanh(load(gates, i)))
            store(scratch.expert_product, (row + i // PANEL) * op["outputs"] + panel * PANEL + i % PANEL, result)


@kernel
def add_experts(op: Operation, batch: Batch, scratch: Scratch, token: int) -> None:
    """Add the chosen experts' results to the residual stream, and the shared MLP's if `result_width` is set."""
    width, weights, chosen = op["inputs"], scratch.choice_weights[token], op["chosen"]
    for i in range(0, width, LANES):
        total = splat(0.0)
        if op["result_width"]:
            total = multiply(load(scratch.product, token * width + i), splat(weights[chosen]))
        for rank in range(chosen):
            result = load(scratch.expert_product, scratch.choices[token, rank] * width + i)
            total = fma(result, splat(weights[rank]), total)
        store(batch.hidden, token * width + i, fma(total, splat(op["scale"]), load(batch.hidden, token * width + i)))
