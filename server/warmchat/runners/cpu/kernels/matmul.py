"""A matmul's input, and one panel of its result. The loops that depend on the weight format are in `tiles/`."""

from typing import Any

from llvmlite import ir

from warmchat.runners.cpu.kernels.activations import activate, softcap
from warmchat.runners.cpu.kernels.jit import kernel, operation
from warmchat.runners.cpu.kernels.layout import Batch, Floats, Model, Scratch
from warmchat.runners.cpu.kernels.operations import ABSENT, ACTIVATIONS, ADD_TO_RESIDUAL, LOGITS, Operation
from warmchat.runners.cpu.kernels.target import CACHE_LINE, LANES, MATMUL_ROWS, PANEL, STREAMS
from warmchat.runners.cpu.kernels.tiles.band import LEAST_TILES
from warmchat.runners.cpu.kernels.vector import add, load, multiply, prefetch_to_write, splat, store

# Bytes between the weights in use and those being fetched. A taller tile has less time to spare after a late line.
AHEAD_EACH_ROW, MOST_AHEAD = 3072, 12288
AHEAD_OF_BLOCK = 512  # for each of several panels that are read at once, beyond its next block
ROWS_AHEAD = 6  # between the result being written and the one being fetched, which another core may hold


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
def count_panel_tasks(op: Operation, tokens: int) -> int:
    """Task `i` multiplies panel `i`, and every panel that is a multiple of this count further on.

    A step of one tile waits for memory, which is quicker when read in several places. Its tasks have several panels.
    """
    panels: int = op["outputs"] // PANEL
    return (panels + STREAMS - 1) // STREAMS if tokens <= MATMUL_ROWS else panels


@kernel
def rows_fitting(sums: Floats, parts: int) -> int:
    """The rows, in whole tiles, whose results for a panel fit in one of so many parts of `sums`."""
    return len(sums) // (parts * PANEL * MATMUL_ROWS) * MATMUL_ROWS


@kernel
def multiply_rows(
    op: Operation, model: Model, scratch: Scratch, panels: range, first_row: int, end_row: int, out: Floats
) -> None:
    """Write [row, output of the panel], or for several panels and one tile, [panel, row of a whole tile, output].

    `first_row` starts a tile. If the rows take several tiles, each prefetches its share of the weights that follow.
    Memory would otherwise stand idle during all tiles but the first.
    """
    format, size = model.formats[op["format"]], panel_bytes(op, model)
    blocks, rows, count = op["inputs"] // format["block"], end_row - first_row, len(panels)
    weights, row_bytes = model.weights[op["matrix"] + panels.start * size :], blocks * format["record_bytes"]
    banded = rows - rows % MATMUL_ROWS if format["band"] and rows >= LEAST_TILES * MATMUL_ROWS else 0
    if banded:
        _call(format["band"], banded, scratch.records[first_row * row_bytes :], weights, blocks, out)
    for row in range(banded, rows, MATMUL_ROWS):
        height = min(MATMUL_ROWS, rows - row)
        ahead, pace = min(max(AHEAD_EACH_ROW * height, format["least_ahead"]), MOST_AHEAD), CACHE_LINE
        if count > 1:
            ahead = format["block_bytes"] + AHEAD_OF_BLOCK
        elif rows > height:
            ahead, pace = size + size * (row - banded) // rows, (CACHE_LINE * height + rows - 1) // rows
        records, stride = scratch.records[(first_row + row) * row_bytes :], panels.step * size
        _call(format["tile"], height, records, weights, blocks, out[row * PANEL :], ahead, pace, count, stride)


@kernel
def multiply_panels(
    op: Operation,
    model: Model,
    batch: Batch,
    scratch: Scratch,
    panels: range,
    first_row: int,
    end_row: int,
    sums: Floats,
) -> None:
    """Multiply these rows of the input by a task's panels, and run the epilogue while `sums` is in the cache."""
    epilogue, width, most = op["epilogue"], op["result_width"], rows_fitting(sums, 1)
    out = batch.hidden if epilogue == ADD_TO_RESIDUAL else batch.logits if epilogue == LOGITS else scratch.product
    for row in range(first_row, end_row, most):
        rows, results = min(most, end_row - row), out[row * width + op["first_output"] :]
        for panel in panels:
            for i in range(0, min(rows, ROWS_AHEAD) * PANEL, LANES):
                prefetch_to_write(results, i // PANEL * width + panel * PANEL + i % PANEL)
        multiply_rows(op, model, scratch, panels, row, row + rows, sums)
        for index, panel in enumerate(panels):
            _run_epilogue(op, model.vectors, sums[index * MATMUL_ROWS * PANEL :], rows, panel * PANEL, results)


@kernel
def _run_epilogue(op: Operation, vectors: Floats, sums: Floats, rows: int, first_output: int, results: Floats) -> None:
    epilogue, width, bias = op["epilogue"], op["result_width"], op["vector"]
    scale, limit, cap = splat(op["scale"]), op["limit"], op["softcap"]
    for i in range(0, rows * PANEL, LANES):
        output, result = first_output + i % PANEL, load(sums, i)
        at = i // PANEL * width + output
        if i // PANEL + ROWS_AHEAD < rows:
            prefetch_to_write(results, at + ROWS_AHEAD * width)
        if bias != ABSENT:
            result = add(result, load(vectors, bias + output))
        result = multiply(result, scale)
        if epilogue >= ACTIVATIONS:
            result = activate(epilogue, load(results, at), result, limit)
        elif epilogue == ADD_TO_RESIDUAL:
            result = add(result, load(results, at))
        elif cap:
            result = softcap(result, cap)
        store(results, at, result)
