"""One panel of a matmul. The epilogue runs on each tile while that is still in the L1 cache."""

from warmchat.runners.cpu.kernels.activations import gelu_tanh, silu, softcap
from warmchat.runners.cpu.kernels.jit import kernel
from warmchat.runners.cpu.kernels.layout import Batch, Floats, Model, Scratch
from warmchat.runners.cpu.kernels.operations import ABSENT, ADD_TO_RESIDUAL, GELU_TANH, LOGITS, SILU, Operation
from warmchat.runners.cpu.kernels.target import GROUP, GROUP_BYTES, LANES, MATMUL_ROWS, PANEL
from warmchat.runners.cpu.kernels.tiles import int8_tile
from warmchat.runners.cpu.kernels.vector import add, fma, load, multiply, splat, store


@kernel
def multiply_panel(
    op: Operation, model: Model, batch: Batch, scratch: Scratch, panel: int, first_row: int, end_row: int, tile: Floats
) -> None:
    """Multiply these rows of `scratch.quantised` by one panel of the operation's matrix."""
    inputs, outputs, epilogue = op["inputs"], op["outputs"], op["epilogue"]
    weights = op["matrix"] + panel * (inputs // GROUP * GROUP_BYTES)
    out = batch.hidden if epilogue == ADD_TO_RESIDUAL else batch.logits if epilogue == LOGITS else scratch.product
    scale, left_bias, right_bias = splat(op["scale"]), splat(0.0), splat(0.0)
    if op["vector"] != ABSENT:
        left_bias = load(model.vectors, op["vector"] + panel * PANEL)
        right_bias = load(model.vectors, op["vector"] + panel * PANEL + LANES)
    for row in range(first_row, end_row, MATMUL_ROWS):
        height = min(MATMUL_ROWS, end_row - row)
        int8_tile(height, scratch.quantised, row * inputs, inputs, model.weights, weights, tile)
        for i in range(height):
            row_scale = splat(scratch.row_scales[row + i])
            left = multiply(fma(load(tile, i * PANEL), row_scale, left_bias), scale)
            right = multiply(fma(load(tile, i * PANEL + LANES), row_scale, right_bias), scale)
            if epilogue in (SILU, GELU_TANH):
                gate = silu(left) if epilogue == SILU else gelu_tanh(left)
                store(out, (row + i) * (outputs // 2) + panel * LANES, multiply(gate, right))
                continue
            at = (row + i) * outputs + panel * PANEL
            if epilogue == ADD_TO_RESIDUAL:
                left, right = add(left, load(out, at)), add(right, load(out, at + LANES))
            elif op["softcap"]:
                left, right = softcap(left, op["softcap"]), softcap(right, op["softcap"])
            store(out, at, left)
            store(out, at + LANES, right)
