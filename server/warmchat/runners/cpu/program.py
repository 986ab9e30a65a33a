"""Turns a `ModelSpec` into the fused step's table of operations, and lists the tensors that the table refers to."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmchat.models.spec import LayerSpec, ModelSpec
from warmchat.runners.cpu.kernels import operations as ops
from warmchat.runners.cpu.kernels.layout import Floats, packed_bytes
from warmchat.runners.cpu.kernels.target import PANEL

EPILOGUES = {"silu": ops.SILU, "gelu_tanh": ops.GELU_TANH}
DEFAULT_FIELDS = {"vector": ops.ABSENT, "rope": ops.ABSENT, "scale": 1.0}


class Part(NamedTuple):
    """A matrix or a vector as the kernels read it: the checkpoint's tensors of these names, joined."""

    names: tuple[str, ...]
    shape: tuple[int, ...]  # of the joined tensors
    is_gate_and_up: bool = False
    offset: float = 0.0  # added to each value


@dataclass
class Program:
    """`matrices` and `vectors` are in the order in which `Model.weights` and `Model.vectors` hold them."""

    operations: list[dict[str, float]] = field(default_factory=list)
    matrices: list[Part] = field(default_factory=list)
    vectors: list[Part] = field(default_factory=list)
    weight_bytes: int = 0
    vector_length: int = 0

    def table(self) -> NDArray[np.void]:
        names = ops.OPERATION.names or ()
        rows = [tuple((DEFAULT_FIELDS | fields).get(name, 0) for name in names) for fields in self.operations]
        return np.array(rows, ops.OPERATION)


def padded(outputs: int) -> int:
    return outputs + -outputs % PANEL


def rope_frequencies(spec: ModelSpec) -> Floats:
    """As `Model.frequencies` holds them."""
    table = np.zeros((len(spec.ropes), 2, spec.head_size // 2), np.float32)
    for variants, rope in zip(table, spec.ropes, strict=True):
        variants[:, : len(rope.frequencies)] = rope.frequencies, rope.long_frequencies
    return table


def build_program(spec: ModelSpec, tensor_names: Container[str]) -> Program:
    """`tensor_names` are the checkpoint's, which say whether a projection has a bias."""
    return _Builder(spec, tensor_names).build()


class _Builder:
    def __init__(self, spec: ModelSpec, tensor_names: Container[str]) -> None:
        self._spec, self._tensor_names = spec, tensor_names
        self._program = Program()

    def build(self) -> Program:
        spec = self._spec
        for index, rope in enumerate(spec.ropes):
            self._add(ops.ROTATIONS, rope=index, rotated=2 * len(rope.frequencies), scale=rope.scale)
        for index, layer in enumerate(spec.layers):
            self._attention(index, layer, spec.layer_prefix(index))
            self._mlp(layer, spec.layer_prefix(index))
        self._add(ops.NORM, logits_only=1, inputs=spec.hidden, vector=self._gains("", spec.final_norm, spec.hidden))
        self._matmul([spec.head], spec.hidden, spec.vocabulary, ops.LOGITS, spec.logit_scale)
        self._program.operations[-1] |= {"logits_only": 1, "softcap": spec.logit_softcap or 0}
        return self._program

    def _attention(self, index: int, layer: LayerSpec, prefix: str) -> None:
        spec, attention = self._spec, layer.attention
        queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        self._add(ops.NORM, inputs=spec.hidden, vector=self._gains(prefix, layer.norms.before_attention, spec.hidden))
        self._matmul([prefix + name for name in attention.qkv], spec.hidden, queries + 2 * keys, ops.STORE)
        place: dict[str, float] = {"layer": index, "inputs": queries + 2 * keys, "scale": attention.scale}
        if attention.rope:
            place |= {"rope": spec.ropes.index(attention.rope), "rotated": 2 * len(attention.rope.frequencies)}
        if attention.qk_norm:
            all_heads = attention.qk_norm == "projection"
            names = tuple(f"{prefix}{name}.weight" for name in attention.qk_norms)
            gains = Part(names, (queries + keys if all_heads else 2 * spec.head_size,), offset=spec.norm_offset)
            place |= {"vector": self._vector(gains), "norm_all_heads": all_heads}
        self._add(ops.ROPE_AND_WRITE_KV, **place)
        self._add(ops.ATTEND, layer=index, window=attention.window or ops.NO_WINDOW, softcap=attention.softcap or 0)
        self._add(ops.MERGE_PARTIALS, inputs=queries)
        self._add_to_residual(prefix, attention.output, queries, layer.norms.after_attention)

    def _mlp(self, layer: LayerSpec, prefix: str) -> None:
        hidden, mlp = self._spec.hidden, layer.mlp
        self._add(ops.NORM, inputs=hidden, vector=self._gains(prefix, layer.norms.before_mlp, hidden))
        self._matmul([prefix + name for name in mlp.gate_up], hidden, 2 * mlp.width, EPILOGUES[mlp.activation])
        self._add(ops.QUANTISE, inputs=mlp.width)
        self._add_to_residual(prefix, mlp.down, mlp.width, layer.norms.after_mlp)

    def _add_to_residual(self, prefix: str, projection: str, inputs: int, norm: str | None) -> None:
        hidden, scale = self._spec.hidden, self._spec.residual_scale
        if norm:
            self._matmul([prefix + projection], inputs, hidden, ops.STORE)
            self._add(ops.ADD_NORMED, inputs=hidden, vector=self._gains(prefix, norm, hidden), scale=scale)
        else:
            self._matmul([prefix + projection], inputs, hidden, ops.ADD_TO_RESIDUAL, scale)

    def _matmul(self, modules: list[str], inputs: int, outputs: int, epilogue: int, scale: float = 1.0) -> None:
        program, is_gated = self._program, epilogue in EPILOGUES.values()
        weights, biases = (tuple(f"{module}.{part}" for module in modules) for part in ("weight", "bias"))
        bias = self._vector(Part(biases, (outputs,), is_gated)) if biases[0] in self._tensor_names else ops.ABSENT
        self._add(
            ops.MATMUL,
            inputs=inputs,
            outputs=padded(outputs),
            matrix=program.weight_bytes,
            vector=bias,
            epilogue=epilogue,
            scale=scale,
        )
        program.matrices.append(Part(weights, (outputs, inputs), is_gated))
        program.weight_bytes += packed_bytes(outputs, inputs)

    def _gains(self, prefix: str, norm: str | None, width: int) -> int:
        if norm is None:
            return ops.ABSENT
        return self._vector(Part((f"{prefix}{norm}.weight",), (width,), offset=self._spec.norm_offset))

    def _vector(self, part: Part) -> int:
        """Where it will begin. Each is padded to whole panels."""
        start = self._program.vector_length
        self._program.vectors.append(part)
        self._program.vector_length += padded(part.shape[0])
        return start

    def _add(self, kind: int, **fields: float) -> None:
        self._program.operations.append({"kind": kind, **fields})
