"""A matmul's input, and one panel of its result. The loops that depend on the weight format are in `tiles/`."""

from typing import Any

from llvmlite import ir

from warmchat.runners.cpu.kernels.activations import activate, softcap
from warmchat.runners.cpu.kernels.jit import kernel, operation
from warmchat.runners.cpu.kernels.layout import Batch, Floats, Model, Scratch
from warmchat.runners.cpu.kernels.operations import ABSENT, ACTIVATIONS, ADD_TO_RESIDUAL, LOGITS, Operation
from warmchat.runners.cpu.kernels.target import CACHE_LINE, LANES, MATMUL_ROWS, PANEL
from warmchat.runners.cpu.kernels.vector import add, load, multiply, prefetch_to_write, splat, store

# Bytes between the weights in use and those being fetched. A taller tile has less time to spare after a late line.
AHEAD_EACH_ROW, MOST_AHEAD = 3072, 12288
LEAST_ROWS_TO_EXPAND = 3 * MATMUL_ROWS


@operation()
def _call(builder: Any, address: Any, *arguments: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(address, signature.as_pointer()), arguments)


@kernel
def set_input(op: Operation, model: Model, scratch: Scratch, row: int, values: Floats, private: Floats) -> None:
    """Make `values` a row of the next matmul's input. They may lie at the start of `private`."""
    format, width = model.formats[op["format"]], op["inputs"]
    blocks, place = width // format["block"], row % MATMUL_ROWS
    if op["input_order"] != ABSENT:
        for i in range(width):
            private[width + i] = values[model.input_orders[op["input_order"] + i]]
        values = private[width:]
    _call(
        format["prepare"], values, blocks, scratch.records[((row - place) * blocks + place) * format["record_bytes"] :]
    )


@kernel
def panel_bytes(op: Operation, model: Model) -> int:
    format = model.formats[op["format"]]
    size: int = op["inputs"] // format["block"] * format["block_bytes"]
    return size


@kernel
def multiply_tile(
    op: Operation, model: Model, scratch: Scratch, panel: int, row: int, first_row: int, end_row: int, out: Floats
) -> None:
    """Write [row, output of the panel] for the tile that starts at `row`.

    If the rows from `first_row` to `end_row` take several tiles, each prefetches its share of the next panel. Memory
    would otherwise stand idle during all tiles but the first. If `out` has room after the tile, for up to a byte a
    weight, the first of many also expands the panel's codes there, so that the others need not.
    """
    format, size = model.formats[op["format"]], panel_bytes(op, model)
    blocks, rows, height = op["inputs"] // format["block"], end_row - first_row, min(MATMUL_ROWS, end_row - row)
    ahead, pace = min(max(AHEAD_EACH_ROW * height, format["least_ahead"]), MOST_AHEAD), CACHE_LINE
    if rows > height:
        ahead, pace = size + size * (row - first_row) // rows, (CACHE_LINE * height + rows - 1) // rows
    records = scratch.records[row * blocks * format["record_bytes"] :]
    weights, room = model.weights[op["matrix"] + panel * size :], out[MATMUL_ROWS * PANEL :]
    if rows >= LEAST_ROWS_TO_EXPAND and 0 < blocks * format["expanded_bytes"] <= room.nbytes:
        if row == first_row:
            _call(format["expand"], weights, blocks, room)
        _call(format["tile"], height, records, weights, blocks, ahead, pace, out, room)
    else:
        _call(format["tile"], height, records, weights, blocks, ahead, pace, out, 0)


@kernel
def multiply_panel(
    op: Operation, model: Model, batch: Batch, scratch: Scratch, panel: int, first_row: int, end_row: int, tile: Floats
) -> None:
    """Multiply these rows of the input by one panel. The epilogue runs on each tile while it is in the L1 cache."""
    epilogue = op["epilogue"]
    out = batch.hidden if epilogue == ADD_TO_RESIDUAL else batch.logits if epilogue == LOGITS else scratch.product
    for row in range(first_row, end_row, MATMUL_ROWS):
        height = min(MATMUL_ROWS, end_row - row)
        start = row * op["result_width"] + op["first_output"] + panel * PANEL
        for i in range(0, height * PANEL, LANES):  # another core may hold these lines
            prefetch_to_write(out, start + i // PANEL * op["result_width"] + i % PANEL)
        multiply_tile(op, model, scratch, panel, row, first_row, end_row, tile)
        for i in range(0, height * PANEL, LANES):
            output, result = panel * PANEL + i % PANEL, load(tile, i)
            if op["vector"] != ABSENT:
                result = add(result, load(model.vectors, op["vector"] + output))
            result = multiply(result, splat(op["scale"]))
            at = start + i // PANEL * op["result_width"] + i % PANEL
            if epilogue >= ACTIVATIONS:
                result = activate(epilogue, load(out, at), result, op["limit"])
            elif epilogue == ADD_TO_RESIDUAL:
                result = add(result, load(out, at))
            elif op["softcap"]:
                result = softcap(result, op["softcap"])
            store(out, at, result)
