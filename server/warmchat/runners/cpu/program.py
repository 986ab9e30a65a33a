"""Turns a `ModelSpec` into the fused step's table of operations."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from warmchat.models.spec import LayerSpec, ModelSpec
from warmchat.runners.cpu.kernels import operations as ops
from warmchat.runners.cpu.kernels.layout import Floats
from warmchat.runners.cpu.kernels.target import PANEL

EPILOGUES = {"silu": ops.SILU, "gelu_tanh": ops.GELU_TANH}
DEFAULT_FIELDS = {"vector": ops.ABSENT, "rope": ops.ABSENT, "scale": 1.0}

Fields = dict[str, float]  # of one operation


class PackedMatrix(NamedTuple):
    """The values of the MATMUL's fields `matrix`, `outputs`, `format` and `input_order`."""

    start: int
    outputs: int
    format: int
    input_order: int


class Packer(Protocol):
    """Adds the checkpoint's tensors to the arrays that the kernels read, and says where they lie."""

    def has(self, name: str) -> bool: ...

    def add_vector(self, names: Sequence[str], length: int, offset: float = 0.0) -> int:
        """Join these tensors, and add `offset` to each value."""

    def add_matrices(self, names: Sequence[str], outputs: int, inputs: int, cut: int = 0) -> Iterator[PackedMatrix]:
        """Join these tensors' outputs into as few matrices as their formats allow. None reaches across output `cut`."""


def padded(outputs: int) -> int:
    return outputs + -outputs % PANEL


def rope_frequencies(spec: ModelSpec) -> Floats:
    """As `Model.frequencies` holds them."""
    table = np.zeros((len(spec.ropes), 2, spec.head_size // 2), np.float32)
    for variants, rope in zip(table, spec.ropes, strict=True):
        variants[:, : len(rope.frequencies)] = rope.frequencies, rope.long_frequencies
    return table


def build_operations(spec: ModelSpec, packer: Packer) -> NDArray[np.void]:
    """The packer is given each tensor in the order in which a step reads them."""
    names = ops.OPERATION.names or ()
    rows = [tuple((DEFAULT_FIELDS | each).get(name, 0) for name in names) for each in _Builder(spec, packer).build()]
    return np.array(rows, ops.OPERATION)


class _Builder:
    def __init__(self, spec: ModelSpec, packer: Packer) -> None:
        self._spec, self._packer = spec, packer
        self._operations: list[Fields] = []

    def build(self) -> list[Fields]:
        spec = self._spec
        for index, rope in enumerate(spec.ropes):
            self._add(ops.ROTATIONS, rope=index, rotated=2 * len(rope.frequencies), scale=rope.scale)
        for index, layer in enumerate(spec.layers):
            self._attention(index, layer, spec.layer_prefix(index))
            self._mlp(layer, spec.layer_prefix(index))
        logits = {"epilogue": ops.LOGITS, "scale": spec.logit_scale, "softcap": spec.logit_softcap or 0}
        last = {"logits_only": 1}
        self._project(self._norm("", spec.final_norm) | last, [spec.head], spec.vocabulary, logits | last)
        return self._operations

    def _attention(self, index: int, layer: LayerSpec, prefix: str) -> None:
        spec, attention = self._spec, layer.attention
        queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        modules = [prefix + name for name in attention.qkv]
        self._project(self._norm(prefix, layer.norms.before_attention), modules, queries + 2 * keys, {})
        place: Fields = {"layer": index, "inputs": queries + 2 * keys, "scale": attention.scale}
        if attention.rope:
            place |= {"rope": spec.ropes.index(attention.rope), "rotated": 2 * len(attention.rope.frequencies)}
        if attention.qk_norm:
            all_heads = attention.qk_norm == "projection"
            names = [f"{prefix}{name}.weight" for name in attention.qk_norms]
            length = queries + keys if all_heads else 2 * spec.head_size
            place |= {"vector": self._packer.add_vector(names, length, spec.norm_offset), "norm_all_heads": all_heads}
        self._add(ops.ROPE_AND_WRITE_KV, **place)
        self._add(ops.ATTEND, layer=index, window=attention.window or ops.NO_WINDOW, softcap=attention.softcap or 0)
        merge: Fields = {"kind": ops.MERGE_PARTIALS, "inputs": queries}
        self._add_to_residual(merge, prefix, attention.output, layer.norms.after_attention)

    def _mlp(self, layer: LayerSpec, prefix: str) -> None:
        mlp, norm = layer.mlp, self._norm(prefix, layer.norms.before_mlp)
        modules = [prefix + name for name in mlp.gate_up]
        for matmul in self._project(norm, modules, 2 * mlp.width, {"result_width": mlp.width}, cut=mlp.width):
            if matmul["first_output"] >= mlp.width:  # the up projection, whose result takes the gate's place
                matmul |= {"epilogue": EPILOGUES[mlp.activation], "first_output": matmul["first_output"] - mlp.width}
        self._add_to_residual({"kind": ops.QUANTISE, "inputs": mlp.width}, prefix, mlp.down, layer.norms.after_mlp)

    def _add_to_residual(self, make_input: Fields, prefix: str, projection: str, norm: str | None) -> None:
        hidden, scale = self._spec.hidden, self._spec.residual_scale
        if norm:
            self._project(make_input, [prefix + projection], hidden, {})
            self._add(ops.ADD_NORMED, inputs=hidden, vector=self._gains(prefix, norm), scale=scale)
        else:
            self._project(make_input, [prefix + projection], hidden, {"epilogue": ops.ADD_TO_RESIDUAL, "scale": scale})

    def _project(
        self, make_input: Fields, modules: list[str], outputs: int, fields: Fields, cut: int = 0
    ) -> list[Fields]:
        """Add these modules' MATMULs, and return them. `make_input` runs again whenever the input's form changes."""
        inputs, first_output, matmuls = int(make_input["inputs"]), 0, []
        last_form: dict[str, int] = {}
        weights, biases = ([f"{module}.{part}" for module in modules] for part in ("weight", "bias"))
        bias = self._packer.add_vector(biases, outputs) if self._packer.has(biases[0]) else None
        for matrix in self._packer.add_matrices(weights, outputs, inputs, cut):
            form = {"format": matrix.format, "input_order": matrix.input_order}
            if form != last_form:
                self._operations.append(make_input | form)
            self._add(
                ops.MATMUL,
                inputs=inputs,
                outputs=padded(matrix.outputs),
                first_output=first_output,
                result_width=padded(outputs),
                format=matrix.format,
                matrix=matrix.start,
                vector=ops.ABSENT if bias is None else bias + first_output,
                epilogue=ops.STORE,
            )
            self._operations[-1] |= fields
            matmuls.append(self._operations[-1])
            first_output, last_form = first_output + matrix.outputs, form
        return matmuls

    def _norm(self, prefix: str, norm: str | None) -> Fields:
        return {"kind": ops.NORM, "inputs": self._spec.hidden, "vector": self._gains(prefix, norm)}

    def _gains(self, prefix: str, norm: str | None) -> int:
        if norm is None:
            return ops.ABSENT
        return self._packer.add_vector([f"{prefix}{norm}.weight"], self._spec.hidden, self._spec.norm_offset)

    def _add(self, kind: int, **fields: float) -> None:
        self._operations.append({"kind": kind, **fields})
