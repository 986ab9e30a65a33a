"""The recurrent mixers: a short causal convolution, and the state of a gated delta net or of Mamba2.

They work in place on the rows of `Scratch.product`. Tokens are taken one by one, on a float32 state, so that the result
does not depend on how a sequence is cut into steps.
"""

import math

from warmchat.runners.batch import NO_STATE
from warmchat.runners.cpu.kernels.activations import silu, times_sigmoid
from warmchat.runners.cpu.kernels.jit import kernel
from warmchat.runners.cpu.kernels.layout import CHANNELS, Batch, Floats, Model, Scratch
from warmchat.runners.cpu.kernels.norms import rms_norm
from warmchat.runners.cpu.kernels.operations import DELTA_NET, SHORT_CONV, Operation
from warmchat.runners.cpu.kernels.target import LANES, PANEL
from warmchat.runners.cpu.kernels.vector import add, fma, load, multiply, prefetch, splat, store, subtract, sum_lanes

L2_EPSILON = 1e-6


@kernel
def convolve(op: Operation, model: Model, batch: Batch, scratch: Scratch, task: int, private: Floats) -> None:
    """Some channels of one segment. The state is each channel's last inputs, as [token, channel]."""
    width, product, taps = op["inputs"], scratch.product, model.vectors[op["vector"] :]
    blocks = (width + CHANNELS - 1) // CHANNELS
    segment, first = task // blocks, task % blocks * CHANNELS
    count, source = min(CHANNELS, width - first), batch.state_sources[segment]
    last_tap, dilation = op["taps"] - 1, op["dilation"]
    history = last_tap * dilation
    for earlier in range(history):
        for i in range(0, count, LANES):
            at = op["state"] + earlier * width + first + i
            store(private, earlier * CHANNELS + i, splat(0.0) if source == NO_STATE else load(model.states[source], at))

    for token in range(batch.segment_starts[segment], batch.segment_starts[segment + 1]):
        row, target = token * op["result_width"] + first, batch.state_targets[token]
        for i in range(0, count, LANES):
            value = load(product, row + op["first_output"] + i)
            if op["mixer"] == SHORT_CONV:
                value = multiply(value, load(product, row + op["values_at"] + i))
            total = load(taps, (last_tap + 1) * width + first + i)  # the bias
            for tap in range(last_tap):
                total = fma(load(private, tap * dilation * CHANNELS + i), load(taps, tap * width + first + i), total)
            total = fma(value, load(taps, last_tap * width + first + i), total)
            store(private, history * CHANNELS + i, value)
            for earlier in range(history):
                later = load(private, (earlier + 1) * CHANNELS + i)
                store(private, earlier * CHANNELS + i, later)
                if target != NO_STATE:
                    store(model.states[target], op["state"] + earlier * width + first + i, later)
            if op["mixer"] == SHORT_CONV:
                total = multiply(total, load(product, row + op["gates_at"] + i))
            else:
                total = silu(total)
            store(product, row + op["first_output"] + i, total)


@kernel
def _scale_to_length(values: Floats, size: int, length: float) -> None:
    squares = splat(0.0)
    for i in range(0, size, LANES):
        squares = fma(load(values, i), load(values, i), squares)
    factor = splat(length / math.sqrt(sum_lanes(squares) + L2_EPSILON))
    for i in range(0, size, LANES):
        store(values, i, multiply(load(values, i), factor))


@kernel
def prepare_scan(op: Operation, model: Model, scratch: Scratch, token: int) -> None:
    """Turn each head's time step into its decay, and set the strength with which its value is written."""
    row, heads, size = scratch.product[token * op["result_width"] :], op["heads"], op["key_size"]
    for head in range(heads):
        rate, bias = model.vectors[op["vector"] + head], model.vectors[op["vector"] + heads + head]
        raw = row[op["decays_at"] + head] + bias
        step = max(raw, 0.0) + math.log1p(math.exp(-abs(raw)))  # softplus
        row[op["decays_at"] + head] = math.exp(-rate * step)
        at = op["strengths_at"] + head
        row[at] = 1 / (1 + math.exp(-row[at])) if op["mixer"] == DELTA_NET else step
    if op["mixer"] == DELTA_NET:
        for head in range(op["key_heads"]):
            _scale_to_length(row[op["queries_at"] + head * size :], size, size**-0.5)
            _scale_to_length(row[op["keys_at"] + head * size :], size, 1.0)


@kernel
def scan(op: Operation, model: Model, batch: Batch, scratch: Scratch, task: int, private: Floats) -> None:
    """One panel of values, for one segment. Its state lies as [key element, value of the panel].

    The panel's left and right vectors may belong to different heads.
    """
    size, panels = op["key_size"], op["heads"] * op["value_size"] // PANEL
    segment, panel = task // panels, task % panels
    left_head, right_head = panel * PANEL // op["value_size"], (panel * PANEL + LANES) // op["value_size"]
    left_at, right_at = (
        left_head * op["key_heads"] // op["heads"] * size,
        right_head * op["key_heads"] // op["heads"] * size,
    )
    state, offset = private, op["state"] + panel * size * PANEL
    if batch.state_sources[segment] == NO_STATE:
        for i in range(0, size * PANEL, LANES):
            store(private, i, splat(0.0))
    else:
        state = model.states[batch.state_sources[segment], offset:]

    for token in range(batch.segment_starts[segment], batch.segment_starts[segment + 1]):
        row, target = scratch.product[token * op["result_width"] :], batch.state_targets[token]
        left_query, left_key = row[op["queries_at"] + left_at :], row[op["keys_at"] + left_at :]
        right_query, right_key = row[op["queries_at"] + right_at :], row[op["keys_at"] + right_at :]
        left_decay, right_decay = splat(row[op["decays_at"] + left_head]), splat(row[op["decays_at"] + right_head])
        at = op["values_at"] + panel * PANEL
        left, right = load(row, at), load(row, at + LANES)
        # Even and odd elements have sums of their own, as one chain of multiply-adds would wait on itself.
        left_even = left_odd = right_even = right_odd = splat(0.0)
        if op["mixer"] == DELTA_NET:  # write only what the state does not recall for this key already
            for i in range(0, size, 2):
                left_even = fma(load(state, i * PANEL), splat(left_key[i]), left_even)
                right_even = fma(load(state, i * PANEL + LANES), splat(right_key[i]), right_even)
                left_odd = fma(load(state, i * PANEL + PANEL), splat(left_key[i + 1]), left_odd)
                right_odd = fma(load(state, i * PANEL + PANEL + LANES), splat(right_key[i + 1]), right_odd)
            left = subtract(left, multiply(add(left_even, left_odd), left_decay))
            right = subtract(right, multiply(add(right_even, right_odd), right_decay))
            left_even = left_odd = right_even = right_odd = splat(0.0)
        else:
            skips = model.vectors[op["vector"] + 2 * op["heads"] :]
            left_even, right_even = multiply(left, splat(skips[left_head])), multiply(right, splat(skips[right_head]))
        left = multiply(left, splat(row[op["strengths_at"] + left_head]))
        right = multiply(right, splat(row[op["strengths_at"] + right_head]))

        updated = private if target == NO_STATE else model.states[target, offset:]
        for i in range(size):
            new_left = fma(splat(left_key[i]), left, multiply(load(state, i * PANEL), left_decay))
            new_right = fma(splat(right_key[i]), right, multiply(load(state, i * PANEL + LANES), right_decay))
            store(updated, i * PANEL, new_left)
            store(updated, i * PANEL + LANES, new_right)
            if target != NO_STATE:  # the next task's part of the slot
                prefetch(updated, (size + i) * PANEL)
                prefetch(updated, (size + i) * PANEL + LANES)
            left_even, left_odd = left_odd, fma(new_left, splat(left_query[i]), left_even)
            right_even, right_odd = right_odd, fma(new_right, splat(right_query[i]), right_even)
        store(row, at, add(left_even, left_odd))
        store(row, at + LANES, add(right_even, right_odd))
        state = updated


@kernel
def gated_norm(op: Operation, model: Model, scratch: Scratch, token: int, out: Floats) -> None:
    """A delta net norms each head and then gates it. Mamba2 gates first, and norms each group of heads."""
    row, width = scratch.product[token * op["result_width"] :], op["inputs"]
    if op["mixer"] == DELTA_NET:
        for at in range(0, width, op["value_size"]):
            rms_norm(op, model, op["vector"], op["value_size"], row, op["values_at"] + at, out, at)
    for i in range(0, width, LANES):
        value = load(out, i) if op["mixer"] == DELTA_NET else load(row, op["values_at"] + i)
        gate = load(row, op["gates_at"] + i)
        store(out, i, times_sigmoid(value, gate) if op["is_sigmoid"] else multiply(value, silu(gate)))
    if op["mixer"] != DELTA_NET:
        group = width // op["key_heads"]
        for at in range(0, width, group):
            rms_norm(op, model, op["vector"] + at, group, out, at, out, at)
