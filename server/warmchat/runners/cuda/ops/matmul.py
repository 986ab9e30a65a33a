"""Products with a `Matrix`, each by the kernel that suits its number of rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from warmchat.models.quantise.gpu_format import MAX_GROUP
from warmchat.models.spec.feed_forward import Activation
from warmchat.runners.cuda import gpu
from warmchat.runners.cuda.kernels import matmul as kernels
from warmchat.runners.cuda.matrix import Matrix
from warmchat.runners.cuda.ops.sizes import tile_count, width
from warmchat.runners.cuda.tiles import MatmulTile, matmul_tile, matvec_tile

MAX_ROWS_ON_CODES = 512  # with more, it pays to expand the matrix to floats for cuBLAS
MAX_SPLITS = 8
BLOCKS_PER_SM = 2
FINISH_BLOCK, EXPAND_ROWS = 1024, 32


class Epilogue(NamedTuple):
    activation: Activation | None = None
    limit: float = 0.0  # of a clamped SwiGLU

    @property
    def halves(self) -> int:
        """2 if the product has gates and then up projections."""
        return 1 if self.activation in (None, "relu2") else 2


NO_EPILOGUE = Epilogue()


@dataclass(frozen=True, slots=True)
class Routing:
    """Which expert each row of a product goes through. See `kernels/experts.py`."""

    experts: int
    choices: Tensor  # [token, chosen]
    weights: Tensor
    counts: Tensor | None  # None if there are so few choices that each is multiplied by itself
    members: Tensor | None


def multiply(inputs: Tensor, matrix: Matrix, bias: Tensor | None = None, epilogue: Epilogue = NO_EPILOGUE) -> Tensor:
    inputs, rows = _in_order(inputs, matrix), len(inputs)
    if not rows:  # as for the output head in a step that wants no logits
        return inputs.new_empty((0, matrix.outputs // epilogue.halves))
    if rows == 1 and _has_matvec(inputs):
        return _matvec(inputs, matrix, bias, epilogue, None)
    if matrix.factors is not None and rows <= MAX_ROWS_ON_CODES:
        return finish(_matmul(inputs, matrix, bias, None), epilogue, inputs.dtype)
    weights = matrix.weights if matrix.factors is None else expand(matrix, inputs.dtype)
    return finish(linear(inputs, weights, bias)[None], epilogue, inputs.dtype)


def multiply_experts(
    inputs: Tensor, matrix: Matrix, bias: Tensor | None, routing: Routing, epilogue: Epilogue = NO_EPILOGUE
) -> Tensor:
    """A row for each choice. `inputs` has one for each token or each choice, and `matrix` has all experts' outputs."""
    if not len(inputs):
        return inputs.new_empty((0, matrix.outputs // routing.experts // epilogue.halves))
    inputs = _in_order(inputs, matrix)
    if routing.counts is None:
        return _matvec(inputs, matrix, bias, epilogue, routing)
    return finish(_matmul(inputs, matrix, bias, routing), epilogue, inputs.dtype)


def takes_choices_singly(inputs: Tensor, chosen: int, experts: int) -> bool:
    """Whether few enough tokens share an expert that grouping them would not pay."""
    return _has_matvec(inputs) and len(inputs) * chosen <= experts


def expand(matrix: Matrix, dtype: torch.dtype, indices: Tensor | None = None) -> Tensor:
    """The rows of a quantised matrix as floats, with their inputs in its own order."""
    rows = matrix.outputs if indices is None else len(indices)
    out = matrix.weights.new_empty((rows, matrix.inputs), dtype=dtype)
    kernels.expand[tile_count(rows, EXPAND_ROWS), tile_count(matrix.inputs, MAX_GROUP)](
        *_tensors(matrix), indices, out, rows, matrix.inputs,
        **_format(matrix), TILE_OUTPUTS=EXPAND_ROWS, TILE_INPUTS=MAX_GROUP,
    )  # fmt: skip
    return out


def finish(sums: Tensor, epilogue: Epilogue, dtype: torch.dtype) -> Tensor:
    """Add up `sums`, which are `[split, row, output]`, and apply the activation."""
    splits, rows, outputs = sums.shape
    if splits == 1 and not epilogue.activation:
        return sums[0]
    out = sums.new_empty((rows, outputs // epilogue.halves), dtype=dtype)
    kernels.finish[rows, tile_count(out.shape[1], FINISH_BLOCK)](
        sums, out, float(epilogue.limit), SPLITS=splits, WIDTH=out.shape[1], ACTIVATION=epilogue.activation,
        HALVES=epilogue.halves, BLOCK=FINISH_BLOCK, **gpu.describe(out.device).launch_options,
    )  # fmt: skip
    return out


def _has_matvec(inputs: Tensor) -> bool:
    return inputs.element_size() == 2  # it reads two inputs as one word


def _in_order(inputs: Tensor, matrix: Matrix) -> Tensor:
    return inputs.contiguous() if matrix.input_order is None else inputs.index_select(1, matrix.input_order)


def _format(matrix: Matrix) -> dict[str, Any]:
    own = matrix.format
    return {"BITS": own.field_bits, "CODE_BITS": own.code_bits, "GROUP": own.group, "STEP_BITS": own.step_bits}


def _tensors(matrix: Matrix) -> tuple[Tensor | None, ...]:
    return matrix.weights, matrix.factors, matrix.steps, matrix.levels


def _matvec(inputs: Tensor, matrix: Matrix, bias: Tensor | None, epilogue: Epilogue, routing: Routing | None) -> Tensor:
    rows, experts = (routing.choices.numel(), routing.experts) if routing else (1, 1)
    out = inputs.new_empty((rows, matrix.outputs // experts // epilogue.halves))
    tile = matvec_tile(matrix.inputs, matrix.format.field_bits)
    kernels.matvec[tile_count(matrix.outputs // experts, tile.outputs), rows](
        inputs, *_tensors(matrix), bias, routing and routing.choices, out,
        float(epilogue.limit), WIDTH=out.shape[1], INPUTS=matrix.inputs, **_format(matrix), REPEATS=rows // len(inputs),
        ACTIVATION=epilogue.activation, HALVES=epilogue.halves, TILE_OUTPUTS=tile.outputs, TILE_INPUTS=tile.inputs,
        num_warps=tile.warps, num_stages=1, **gpu.describe(out.device).launch_options,
    )  # fmt: skip
    return out


def _matmul(inputs: Tensor, matrix: Matrix, bias: Tensor | None, routing: Routing | None) -> Tensor:
    """`[split, row, output]`."""
    device = gpu.describe(inputs.device)
    tokens, rows, experts = len(inputs), len(inputs), 1
    if routing:
        tokens, rows, experts = len(routing.choices), routing.choices.numel(), routing.experts
    outputs = matrix.outputs // experts
    tile = matmul_tile(device, tile_count(rows, experts), matrix.format, inputs.element_size())
    # Each expert may leave one tile partly empty.
    row_tiles = min(rows, rows // tile.rows + experts) if routing else tile_count(rows, tile.rows)
    output_tiles = tile_count(outputs, tile.outputs)
    splits = 1 if routing else _splits(device, row_tiles * output_tiles, matrix, tile)
    out = inputs.new_empty((splits, rows, outputs), dtype=inputs.dtype if splits == 1 else torch.float32)
    kernels.matmul[row_tiles, output_tiles, splits](
        inputs, *_tensors(matrix), bias, routing and routing.counts,
        routing and routing.members, out, tokens, experts, outputs, matrix.inputs, **_format(matrix),
        REPEATS=rows // len(inputs), EXPERTS=width(experts), TILE_ROWS=tile.rows, TILE_OUTPUTS=tile.outputs,
        TILE_INPUTS=tile.inputs, EVEN=matrix.inputs % tile.inputs == 0, num_warps=tile.warps, num_stages=tile.stages,
        **device.launch_options,
    )  # fmt: skip
    return out


def _splits(device: gpu.Gpu, blocks: int, matrix: Matrix, tile: MatmulTile) -> int:
    """A matrix with too few outputs to fill the device has its inputs split too."""
    wanted = width(tile_count(BLOCKS_PER_SM * device.sm_count, blocks), least=1)
    return min(wanted, MAX_SPLITS, tile_count(matrix.inputs, tile.inputs))
