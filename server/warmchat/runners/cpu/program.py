"""Turns a `ModelSpec` into the fused step's table of operations."""

import numpy as np
from numpy.typing import NDArray

from warmchat.models.experts import DOWN, GATE_UP
from warmchat.models.spec import AttentionSpec, ExpertsSpec, LayerSpec, MlpSpec, ModelSpec, Projected
from warmchat.runners.cpu.emitter import EPILOGUES, Emitter, Fields, Packer, part_starts
from warmchat.runners.cpu.kernels import operations as ops
from warmchat.runners.cpu.kernels.layout import Floats
from warmchat.runners.cpu.recurrent_program import add_recurrent_mixer, state_floats

DEFAULT_FIELDS = dict.fromkeys(("vector", "rope", "gates_at", "input_order"), ops.ABSENT) | {"scale": 1.0}


def rope_frequencies(spec: ModelSpec) -> Floats:
    """As `Model.frequencies` holds them."""
    table = np.zeros((len(spec.ropes), 2, spec.head_size // 2), np.float32)
    for variants, rope in zip(table, spec.ropes, strict=True):
        variants[:, : len(rope.frequencies)] = rope.frequencies, rope.long_frequencies
    return table


def build_operations(spec: ModelSpec, packer: Packer) -> NDArray[np.void]:
    """The packer is given each tensor in the order in which a step reads them."""
    names = ops.OPERATION.names or ()
    emitter = Emitter(spec, packer)
    _add_model(emitter)
    rows = [tuple((DEFAULT_FIELDS | each).get(name, 0) for name in names) for each in emitter.operations]
    return np.array(rows, ops.OPERATION)


def _add_model(emitter: Emitter) -> None:
    spec, kv_layer, state = emitter.spec, 0, 0
    for index, rope in enumerate(spec.ropes):
        emitter.add(ops.ROTATIONS, rope=index, rotated=2 * len(rope.frequencies), scale=rope.scale)
    for index, layer in enumerate(spec.layers):
        prefix, mixer = spec.layer_prefix(index), layer.mixer
        norm = emitter.norm(prefix, layer.norms.before_attention)
        if isinstance(mixer, AttentionSpec):
            parts = spec.mixer_inputs(layer)
            emitter.project(norm, prefix, parts, {})
            mixed = _add_attention(emitter, mixer, prefix, part_starts(parts), kv_layer)
            kv_layer += 1
        else:
            mixed = add_recurrent_mixer(emitter, mixer, prefix, norm, state)
            state += state_floats(mixer)
        emitter.add_to_residual(mixed, prefix, mixer.output, layer.norms.after_attention)
        _add_feed_forward(emitter, layer, prefix)
    logits = {"epilogue": ops.LOGITS, "scale": spec.logit_scale, "softcap": spec.logit_softcap or 0}
    last, head = {"logits_only": 1}, Projected((spec.head,), spec.vocabulary)
    emitter.project(emitter.norm("", spec.final_norm) | last, "", [head], logits | last)


def _add_attention(emitter: Emitter, attention: AttentionSpec, prefix: str, starts: list[int], layer: int) -> Fields:
    """`starts` are those of its projected parts. Returns the `make_input` of its output projection."""
    spec, packer = emitter.spec, emitter.packer
    queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    place: Fields = {"layer": layer, "inputs": starts[-1], "scale": attention.scale}
    if attention.rope:
        place |= {"rope": spec.ropes.index(attention.rope), "rotated": 2 * len(attention.rope.frequencies)}
    if attention.qk_norm:
        all_heads = attention.qk_norm == "projection"
        names = [f"{prefix}{name}.weight" for name in attention.qk_norms]
        gains = packer.read_vector(names, queries + keys if all_heads else 2 * spec.head_size)
        place |= {"vector": packer.add_vector(gains + spec.norm_offset), "norm_all_heads": all_heads}
    emitter.add(ops.ROPE_AND_WRITE_KV, **place)
    emitter.add(ops.ATTEND, layer=layer, window=attention.window or ops.NO_WINDOW, softcap=attention.softcap or 0)
    gates_at = starts[1] if attention.gate else ops.ABSENT
    return {"kind": ops.MERGE_PARTIALS, "inputs": queries, "result_width": starts[-1], "gates_at": gates_at}


def _add_feed_forward(emitter: Emitter, layer: LayerSpec, prefix: str) -> None:
    mlp, experts, hidden = layer.mlp, layer.experts, emitter.spec.hidden
    norm = emitter.norm(prefix, layer.norms.before_mlp)
    if experts is None:
        assert mlp
        emitter.add_to_residual(_add_gate_up(emitter, mlp, prefix, norm), prefix, mlp.down, layer.norms.after_mlp)
        return
    _add_experts(emitter, experts, prefix, norm)
    if mlp:
        emitter.project(_add_gate_up(emitter, mlp, prefix, norm), prefix, [Projected((mlp.down,), hidden)], {})
    scale = emitter.spec.residual_scale
    emitter.add(ops.ADD_EXPERTS, inputs=hidden, chosen=experts.chosen, result_width=hidden if mlp else 0, scale=scale)


def _add_gate_up(emitter: Emitter, mlp: MlpSpec, prefix: str, norm: Fields) -> Fields:
    """Returns the `make_input` of the down projection."""
    for matmul in emitter.project(norm, prefix, mlp.projected, {"result_width": mlp.width}, cut=mlp.width):
        if matmul["first_output"] >= mlp.width:  # the up projection, whose result takes the gate's place
            matmul |= {"epilogue": EPILOGUES[mlp.activation], "first_output": matmul["first_output"] - mlp.width}
    return {"kind": ops.QUANTISE, "inputs": mlp.width, "result_width": mlp.width}


def _add_experts(emitter: Emitter, experts: ExpertsSpec, prefix: str, norm: Fields) -> None:
    """Their results stay in `Scratch.expert_product`."""
    hidden, width, starts = emitter.spec.hidden, experts.width, part_starts(experts.projected)
    sizes: Fields = {"experts": experts.count, "chosen": experts.chosen}
    emitter.project(norm, prefix, experts.projected, {})
    gates_at = starts[1] if experts.shared_gate else ops.ABSENT
    emitter.add(ops.ROUTE, result_width=starts[-1], gates_at=gates_at, normalised=experts.normalised, **sizes)
    emitter.add(ops.GROUP_BY_EXPERT, **sizes)

    name = f"{prefix}{experts.module}."
    gate_up = emitter.packer.add_experts(name + GATE_UP, (experts.count, 2 * width, hidden), is_gated=True)
    fields = sizes | {"inputs": hidden, "format": gate_up.format}
    emitter.add(ops.NORM_FOR_EXPERTS, vector=norm["vector"], **fields)
    emitter.add(
        ops.EXPERT_MATMUL, matrix=gate_up.start, outputs=width, epilogue=EPILOGUES[experts.activation], **fields
    )
    down = emitter.packer.add_experts(name + DOWN, (experts.count, hidden, width), is_gated=False)
    fields = sizes | {"inputs": width, "format": down.format}
    emitter.add(ops.QUANTISE_FOR_EXPERTS, **fields)
    emitter.add(ops.EXPERT_MATMUL, matrix=down.start, outputs=hidden, epilogue=ops.STORE, **fields)
