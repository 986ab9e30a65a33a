"""A mixture of experts. The batch's tokens are grouped by expert, so that each chosen expert is read once.

A token's results are summed in the order of its own choices, whatever else the batch holds.
"""

import math

import numpy as np

from warmchat.runners.cpu.kernels.activations import activate
from warmchat.runners.cpu.kernels.jit import kernel
from warmchat.runners.cpu.kernels.layout import EXPERT, FIRST_ROW, ROW_COUNT, Batch, Floats, Model, Scratch
from warmchat.runners.cpu.kernels.matmul import count_panel_tasks, multiply_rows, rows_fitting, set_input
from warmchat.runners.cpu.kernels.norms import rms_norm
from warmchat.runners.cpu.kernels.operations import ABSENT, RELU2, STORE, Operation
from warmchat.runners.cpu.kernels.target import LANES, MATMUL_ROWS, PANEL
from warmchat.runners.cpu.kernels.vector import add, fma, load, splat, store


@kernel
def count_groups(op: Operation, tokens: int) -> int:
    """The most experts that the batch can choose. Every thread must know a phase's tasks before the router has run."""
    return int(min(op["experts"], tokens * op["chosen"]))


@kernel
def _keep_best_groups(op: Operation, scores: Floats) -> None:
    """Rule out the experts of the other groups. The groups' own scores are put after the experts'."""
    size, totals = op["experts"] // op["groups"], scores[op["experts"] :]
    for group in range(op["groups"]):
        best = second = -np.inf
        for expert in range(group * size, (group + 1) * size):
            best, second = max(best, scores[expert]), max(second, min(best, scores[expert]))
        totals[group] = best + second
    for group in range(op["groups"]):
        better = 0
        for other in range(op["groups"]):
            better += totals[other] > totals[group] or (totals[other] == totals[group] and other < group)
        for expert in range(group * size, (group + 1) * size if better >= op["chosen_groups"] else 0):
            scores[expert] = -np.inf


@kernel
def route(op: Operation, model: Model, scratch: Scratch, token: int, scores: Floats) -> None:
    """Choose a token's experts from the router's logits, the likeliest first."""
    logits, count, chosen = scratch.product[token * op["result_width"] :], op["experts"], op["chosen"]
    choices, weights, top = scratch.choices[token], scratch.choice_weights[token], logits[0]
    for expert in range(count):
        top = max(top, logits[expert])
        scores[expert] = logits[expert]
        if op["is_sigmoid"]:
            logits[expert] = 1 / (1 + math.exp(-logits[expert]))
            scores[expert] = logits[expert] + model.vectors[op["vector"] + expert]
    if op["chosen_groups"] < op["groups"]:
        _keep_best_groups(op, scores)
    total = 0.0
    for rank in range(chosen):
        best, best_score = rank, -np.inf
        for expert in range(count):
            if scores[expert] > best_score:
                best, best_score = expert, scores[expert]
        scores[best] = -np.inf
        choices[rank], weights[rank] = best, logits[best] if op["is_sigmoid"] else math.exp(logits[best] - top)
        total += weights[rank]
    if not op["normalised"]:
        total = 1.0 if op["is_sigmoid"] else 0.0
        for expert in range(0 if op["is_sigmoid"] else count):
            total += math.exp(logits[expert] - top)
    for rank in range(chosen):
        weights[rank] *= model.vectors[op["vector"] + count + choices[rank]] / (total + 1e-20)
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
    values = batch.hidden[token * op["inputs"] :]
    if op["vector"] != ABSENT:
        rms_norm(op, model, op["vector"], op["inputs"], values, 0, private, 0)
        values = private
    for rank in range(op["chosen"]):
        set_input(op, model, scratch, scratch.choices[token, rank], values, private)


@kernel
def quantise_for_experts(op: Operation, model: Model, scratch: Scratch, task: int, private: Floats) -> None:
    row = scratch.choices[task // op["chosen"], task % op["chosen"]]
    set_input(op, model, scratch, row, scratch.expert_product[row * op["inputs"] :], private)


@kernel
def multiply_expert_panels(op: Operation, model: Model, scratch: Scratch, tokens: int, task: int, sums: Floats) -> None:
    """With a gated activation as its epilogue, an expert's panels are its gate's and its up projection's in turn."""
    outputs, epilogue, tasks = op["outputs"], op["epilogue"], count_panel_tasks(op, tokens)
    group, panels = scratch.groups[task // tasks], range(task % tasks, outputs // PANEL, tasks)
    halves = 1 if epilogue in (STORE, RELU2) else 2
    end, most = group[FIRST_ROW] + group[ROW_COUNT], rows_fitting(sums, halves)
    first_panel = (group[EXPERT] * panels.stop + panels.start) * halves
    end_panel = (group[EXPERT] + 1) * panels.stop * halves
    ups = (halves - 1) * most * PANEL  # where the second half's results begin in `sums`
    for row in range(group[FIRST_ROW], end, most):
        height = min(most, end - row)
        for half in range(halves):
            own = range(first_panel + half, end_panel, tasks * halves)
            multiply_rows(op, model, scratch, own, row, row + height, sums[half * ups :])
        for index, panel in enumerate(panels):
            tile = sums[index * MATMUL_ROWS * PANEL :]
            for i in range(0, height * PANEL, LANES):
                output, gate, result = panel * PANEL + i % PANEL, load(tile, i), load(tile, ups + i)
                if op["vector"] != ABSENT:
                    bias = op["vector"] + group[EXPERT] * halves * outputs + output
                    gate = add(gate, load(model.vectors, bias))
                    result = add(result, load(model.vectors, bias + (halves - 1) * outputs))
                if epilogue != STORE:
                    result = activate(epilogue, gate, result, op["limit"])
                store(scratch.expert_product, (row + i // PANEL) * outputs + output, result)


@kernel
def sum_experts(op: Operation, model: Model, scratch: Scratch, token: int, private: Floats) -> None:
    """Add the chosen experts' results to the MLP's, if there is one. With gains, each side is normed first."""
    width, weights, chosen = op["inputs"], scratch.choice_weights[token], op["chosen"]
    row = scratch.product[token * width :]
    for i in range(0, width, LANES):
        total = splat(0.0)
        for rank in range(chosen):
            result = load(scratch.expert_product, scratch.choices[token, rank] * width + i)
            total = fma(result, splat(weights[rank]), total)
        store(private, i, total)
    if op["vector"] != ABSENT:
        rms_norm(op, model, op["vector"], width, private, 0, private, 0)
        rms_norm(op, model, op["vector"] + width, width, row, 0, row, 0)
    for i in range(0, width, LANES):
        total = load(private, i)
        store(row, i, fma(load(row, i), splat(weights[chosen]), total) if op["has_mlp"] else total)
