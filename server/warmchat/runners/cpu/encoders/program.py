"""Turns an encoder's layers into the fused step's operations, and packs their tensors."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from warmchat.models.quantise.int8 import quantise_int8
from warmchat.runners.cpu.emitter import OperationFields
from warmchat.runners.cpu.encoders.layers import Bounds, EncoderLayer, Linear, Norm
from warmchat.runners.cpu.kernels import encoders
from warmchat.runners.cpu.kernels import operations as ops
from warmchat.runners.cpu.kernels.layout import Floats, aligned_zeros
from warmchat.runners.cpu.kernels.target import PANEL, padded
from warmchat.runners.cpu.pages import LayerKv
from warmchat.runners.cpu.panels import Bytes, pack_matrix
from warmchat.runners.cpu.program import DEFAULT_FIELDS

SMOOTHING_FLOOR = 0.1  # as a share of the mean


def layer_kv(layer: EncoderLayer) -> LayerKv:
    """A page holds one layer's KV, which the next layer overwrites."""
    return LayerKv(layer.key_heads, padded(layer.padded_head_size))


class EncoderProgram:
    """It keeps nothing of the layers that it is given, so only one at a time has to be held as floats."""

    def __init__(self) -> None:
        self.layer_starts: list[int] = []  # among the operations
        self._operations: list[OperationFields] = []
        self._matrices: list[Bytes] = []
        self._vectors: list[Floats] = []

    def add_layer(self, layer: EncoderLayer) -> None:
        self.layer_starts.append(len(self._operations))
        self._add_attention(layer)
        self._add_mlp(layer)

    def add_norm(self, norm: Norm) -> None:
        self._add(self._norm(norm))

    def finish(self) -> tuple[NDArray[np.void], Bytes, Floats]:
        """The fields `operations`, `weights` and `vectors` of a `Model`."""
        rows = [tuple(each.get(name, 0) for name in ops.OPERATION.names or ()) for each in self._operations]
        weights = aligned_zeros((end := sum(map(len, self._matrices)),), np.uint8)
        while self._matrices:  # each is freed as it is copied
            panels = self._matrices.pop()
            weights[end - len(panels) : end], end = panels, end - len(panels)
        weights.flags.writeable = False  # as mapped weights are, or Numba would compile the step a second time
        return np.array(rows, ops.OPERATION), weights, np.concatenate(self._vectors)

    def _add_attention(self, layer: EncoderLayer) -> None:
        size, kv = layer.padded_head_size, layer_kv(layer)
        as_stored, for_rope = partial(_padded_heads, layer, None), partial(_padded_heads, layer, layer.rope_order)
        parts = list(map(_with_outputs, layer.qkv, (for_rope, for_rope, as_stored)))
        _, keys_at, values_at, width = self._project_normed(layer.before_attention, parts)

        heads: OperationFields = {"heads": layer.heads, "key_heads": kv.heads, "key_size": size, "value_size": size}
        heads |= {"head_stride": kv.head_stride, "values_start": kv.values_start, "result_width": width}
        written = heads | {"keys_at": keys_at, "values_at": values_at, "scale": layer.scale, "writes_kv": True}
        if layer.rope_order:
            written |= {"rope": 0, "rotated": layer.head_size}
        if norms := layer.head_norms:
            share = layer.head_size / size  # a head's padding lowers its mean square to this share
            gains = torch.cat([*(for_rope(each.gains.float()) for each in norms), torch.ones(size)]) * share**0.5
            written |= {"vector": self._vector(gains), "normed_parts": 3, "epsilon": norms[0].epsilon * share}
        self._add(written | {"kind": ops.ROPE_AND_WRITE_KV})
        self._add(heads | {"kind": ops.ATTEND, "window": ops.NO_WINDOW, "sees_spans": True})

        kind = encoders.CLAMPED_MERGE if layer.output.input_bounds else ops.MERGE_PARTIALS
        output = layer.output._replace(weight=as_stored(layer.output.weight.T).T)
        self._add_to_residual(heads | {"kind": kind, "inputs": layer.heads * size}, output, layer.after_attention)

    def _add_mlp(self, layer: EncoderLayer) -> None:
        width = layer.padded_mlp_width
        parts = [_with_outputs(each, partial(_padded_rows, width)) for each in (layer.up, layer.gate) if each]
        starts = self._project_normed(layer.before_mlp, parts)
        activate: OperationFields = {"kind": encoders.GELU, "inputs": width, "result_width": starts[-1]}
        activate["gates_at"] = starts[1] if layer.gate else ops.ABSENT
        down = layer.down._replace(weight=_padded_rows(width, layer.down.weight.T).T)
        self._add_to_residual(activate, down, layer.after_mlp)

    def _add_to_residual(self, make_input: OperationFields, linear: Linear, norm: Norm | None) -> None:
        if not (norm or linear.output_bounds):
            self._project(make_input, [linear], ops.ADD_TO_RESIDUAL)
            return
        self._project(make_input, [linear])
        self._add((self._norm(norm) if norm else {}) | {"kind": ops.ADD_NORMED, "inputs": len(linear.weight)})

    def _project_normed(self, norm: Norm, parts: Sequence[Linear]) -> list[int]:
        if norm.residual_squares is None:
            return self._project(self._norm(norm), parts)
        factors = _smoothing_factors(norm.residual_squares, parts)
        return self._project(self._norm(norm, factors), [each._replace(weight=each.weight / factors) for each in parts])

    def _project(self, make_input: OperationFields, parts: Sequence[Linear], epilogue: int = ops.STORE) -> list[int]:
        """Returns where each part begins in a token's result, and where the last one ends."""
        starts = np.cumsum([0, *(padded(len(part.weight)) for part in parts)]).tolist()
        for index, part in enumerate(parts):
            if not index or part.input_bounds != parts[index - 1].input_bounds:
                self._add(make_input | self._bounds(part.input_bounds))
            outputs = starts[index + 1] - starts[index]
            place = {"first_output": starts[index], "outputs": outputs, "result_width": starts[-1]}
            bias = ops.ABSENT if part.bias is None else self._vector(_padded_rows(outputs, part.bias))
            matmul = {"inputs": part.weight.shape[1], "matrix": sum(map(len, self._matrices)), "vector": bias}
            self._add(place | matmul | {"kind": ops.MATMUL, "epilogue": epilogue})
            self._matrices.append(pack_matrix(quantise_int8(part.weight.detach().contiguous()), PANEL))
            if part.output_bounds:
                self._add(place | self._bounds(part.output_bounds) | {"kind": encoders.CLAMP})
        return list(starts)

    def _norm(self, norm: Norm, factors: Tensor | None = None) -> OperationFields:
        """A `make_input` that reads the residual stream."""
        if norm.biases is None:
            kind, values = encoders.CLAMPED_RMS_NORM, norm.gains
        elif norm.residual_squares is None:
            kind, values = encoders.LAYER_NORM, torch.cat([norm.gains, norm.biases])
        else:
            factors = torch.ones_like(norm.gains) if factors is None else factors
            kind, values = encoders.LAYER_NORM_IN_PLACE, torch.cat([norm.gains, norm.biases, factors])
        return {"kind": kind, "inputs": len(norm.gains), "vector": self._vector(values), "epsilon": norm.epsilon}

    def _bounds(self, bounds: Bounds | None) -> OperationFields:
        return {"values_at": self._vector(torch.stack(bounds))} if bounds else {}

    def _vector(self, values: Tensor) -> int:
        start = sum(map(len, self._vectors))
        self._vectors.append(_padded_rows(padded(len(values)), values.detach().float()).numpy())
        return start

    def _add(self, fields: OperationFields) -> None:
        self._operations.append(DEFAULT_FIELDS | {"values_at": ops.ABSENT} | fields)


def _smoothing_factors(input_squares: Tensor, parts: Sequence[Linear]) -> Tensor:
    """What to multiply each input by, and to divide its weights by, so that the two have a like size.

    A few of BERT's inputs are far larger than the others, and would magnify the rounding of every weight in their
    block. This is SmoothQuant's method. Each mean square gets a floor, as a small sample underrates some.
    """
    weight_squares = torch.cat([each.weight for each in parts]).square().mean(0)
    inputs, weights = (each + SMOOTHING_FLOOR * each.mean() for each in (input_squares, weight_squares))
    return (weights / inputs) ** 0.25


def _with_outputs(linear: Linear, arrange: Callable[[Tensor], Tensor]) -> Linear:
    return linear._replace(weight=arrange(linear.weight), bias=None if linear.bias is None else arrange(linear.bias))


def _padded_rows(count: int, rows: Tensor) -> Tensor:
    return pad(rows, (0, 0) * (rows.ndim - 1) + (0, count - len(rows)))


def _padded_heads(layer: EncoderLayer, order: list[int] | None, rows: Tensor) -> Tensor:
    """Put each head's rows in this order, and fill them up with zeros to whole vectors."""
    elements = rows.unflatten(0, (-1, layer.head_size)).transpose(0, 1)
    return _padded_rows(layer.padded_head_size, elements[order] if order else elements).transpose(0, 1).flatten(0, 1)
