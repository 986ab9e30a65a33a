"""Turns a `ModelSpec` into the fused step's table of operations."""

import numpy as np
import torch
from numpy.typing import NDArray

from warmchat.models.spec.draft_head import CENTROIDS, INPUT_PROJECTION, OUTPUT_PROJECTION, AssistantSpec, MtpSpec
from warmchat.models.spec.feed_forward import LayerInputsSpec, MlpSpec
from warmchat.models.spec.model import AttentionSpec, LayerSpec, ModelSpec
from warmchat.models.spec.projections import Projected
from warmchat.runners.cpu.emitter import EPILOGUES, Emitter, OperationFields, Packer, part_starts
from warmchat.runners.cpu.experts_program import add_expert_results, add_experts
from warmchat.runners.cpu.kernels import operations as ops
from warmchat.runners.cpu.kernels.layout import Floats
from warmchat.runners.cpu.pages import kv_starts
from warmchat.runners.cpu.recurrent_program import add_recurrent_mixer, state_floats

DEFAULT_FIELDS = dict.fromkeys(("vector", "rope", "gates_at", "input_order"), ops.ABSENT) | {"scale": 1.0}


def rope_frequencies(spec: ModelSpec) -> Floats:
    """As `Model.frequencies` holds them."""
    longest = max((len(rope.frequencies) for rope in spec.ropes), default=0)
    table = np.zeros((len(spec.ropes), 2, longest), np.float32)
    for variants, rope in zip(table, spec.ropes, strict=True):
        variants[:, : len(rope.frequencies)] = rope.frequencies, rope.long_frequencies
    return table


def build_operations(spec: ModelSpec, packer: Packer) -> NDArray[np.void]:
    """The packer is given each tensor in the order in which a step reads them."""
    names = ops.OPERATION.names or ()
    emitter = Emitter(spec, packer)
    _add_model(emitter)
    rows = [tuple((DEFAULT_FIELDS | each).get(name, 0) for name in names) for each in emitter.operations]
    operations = np.array(rows, ops.OPERATION)
    writers = np.isin(operations["kind"], (ops.CONVOLVE, ops.SCAN)) | (operations["writes_kv"] == 1)
    operations["for_logits"][np.flatnonzero(writers).max(initial=-1) + 1 :] = 1
    return operations


def _add_model(emitter: Emitter) -> None:
    spec, state = emitter.spec, 0
    if head := spec.draft_head:
        joined: OperationFields = {"inputs": 2 * head.target_hidden, "result_width": 2 * head.target_hidden}
        emitter.add_to_residual(joined | {"kind": ops.QUANTISE}, "", INPUT_PROJECTION, None)
    for index, rope in enumerate(spec.ropes):
        emitter.add(ops.ROTATIONS, rope=index, rotated=2 * len(rope.frequencies), scale=rope.scale)
    if spec.layer_inputs:
        _add_layer_inputs(emitter, spec.layer_inputs)
    for index, layer in enumerate(spec.layers):
        prefix = spec.layer_prefix(index)
        if mixer := layer.mixer:
            norm = emitter.norm(prefix, layer.norms.before_attention)
            if isinstance(mixer, AttentionSpec):
                mixed = _add_attention(emitter, mixer, index, norm)
            else:
                mixed = add_recurrent_mixer(emitter, mixer, prefix, norm, state)
                state += state_floats(mixer)
            emitter.add_to_residual(mixed, prefix, mixer.output, layer.norms.after_attention)
        if layer.mlp or layer.experts:
            _add_feed_forward(emitter, layer, prefix)
        if spec.layer_inputs:
            _add_layer_input(emitter, spec.layer_inputs, index)
        if layer.output_scale:
            scale = float(emitter.packer.read_vector([prefix + layer.output_scale], 1))
            emitter.add(ops.SCALE_RESIDUAL, inputs=spec.hidden, scale=scale)
    if isinstance(head, AssistantSpec):
        _add_output(emitter, Projected((OUTPUT_PROJECTION,), head.target_hidden), {})
        if head.clusters:
            _add_output(emitter, Projected((CENTROIDS,), head.clusters, is_exact=True), {"epilogue": ops.LOGITS})
    if not isinstance(head, MtpSpec):
        logits = {"epilogue": ops.LOGITS, "scale": spec.logit_scale, "softcap": spec.logit_softcap or 0}
        _add_output(emitter, Projected((spec.head,), spec.vocabulary), logits)


def _add_output(emitter: Emitter, projected: Projected, fields: OperationFields) -> None:
    """Two operations: the final norm, and a matmul."""
    last = {"logits_only": 1}
    emitter.project(emitter.norm("", emitter.spec.final_norm) | last, "", [projected], fields | last)


def _add_attention(emitter: Emitter, attention: AttentionSpec, index: int, norm: OperationFields) -> OperationFields:
    """Returns the `make_input` of its output projection."""
    spec, packer, prefix = emitter.spec, emitter.packer, emitter.spec.layer_prefix(index)
    (kv_heads, size), writes_kv = spec.kv_shape(attention), attention.kv_from is None
    parts = spec.mixer_inputs(spec.layers[index])
    starts = part_starts(parts)
    emitter.project(norm, prefix, parts, {})
    heads: OperationFields = {"heads": spec.heads, "key_heads": kv_heads, "key_size": size, "result_width": starts[-1]}
    heads["kv_start"] = kv_starts(spec)[index if attention.kv_from is None else attention.kv_from]

    place = heads | {"scale": attention.scale, "writes_kv": writes_kv}
    if attention.rope:
        place |= {"rope": spec.ropes.index(attention.rope), "rotated": 2 * len(attention.rope.frequencies)}
    if attention.qk_norm:
        all_heads = attention.qk_norm == "projection"
        names = [f"{prefix}{name}.weight" for name in attention.qk_norms[: 1 + writes_kv]]
        gains = packer.read_vector(names, (spec.heads + kv_heads if all_heads else len(names)) * size)
        place["vector"] = packer.add_vector(torch.cat([gains + spec.norm_offset, torch.ones(size)]))
        place |= {"norm_all_heads": all_heads, "normed_parts": len(names) + attention.norms_values}
    emitter.add(ops.ROPE_AND_WRITE_KV, **place)
    heads["first_position"] = isinstance(spec.draft_head, MtpSpec)  # no hidden state comes before the first token
    emitter.add(ops.ATTEND, window=attention.window or ops.NO_WINDOW, softcap=attention.softcap or 0, **heads)

    merge = heads | {"kind": ops.MERGE_PARTIALS, "inputs": spec.heads * size}
    if attention.gate:
        merge["gates_at"] = starts[1]
    if attention.sinks:
        merge["vector"] = packer.add_vector(packer.read_vector([prefix + attention.sinks], spec.heads))
    return merge


def _add_feed_forward(emitter: Emitter, layer: LayerSpec, prefix: str) -> None:
    mlp, experts, spec = layer.mlp, layer.experts, emitter.spec
    norm = emitter.norm(prefix, layer.norms.before_mlp)
    if experts is None:
        assert mlp
        emitter.add_to_residual(_add_gate_up(emitter, mlp, prefix, norm), prefix, mlp.down, layer.norms.after_mlp)
        return
    add_experts(emitter, experts, prefix, norm)
    if mlp:
        emitter.project(_add_gate_up(emitter, mlp, prefix, norm), prefix, [Projected((mlp.down,), spec.hidden)], {})
    add_expert_results(emitter, experts, prefix, has_mlp=mlp is not None)
    gains = emitter.gains(prefix, layer.norms.after_mlp)
    emitter.add(ops.ADD_NORMED, inputs=spec.hidden, vector=gains, scale=spec.residual_scale)


def _add_gate_up(emitter: Emitter, mlp: MlpSpec, prefix: str, norm: OperationFields) -> OperationFields:
    """Returns the `make_input` of the down projection."""
    gates = mlp.width if mlp.is_gated else 0
    for matmul in emitter.project(norm, prefix, mlp.projected, {"result_width": mlp.width}, cut=gates):
        if matmul["first_output"] >= gates:  # the up projection, whose result takes the gate's place
            matmul |= {"epilogue": EPILOGUES[mlp.activation], "first_output": matmul["first_output"] - gates}
    return {"kind": ops.QUANTISE, "inputs": mlp.width, "result_width": mlp.width}


def _add_layer_inputs(emitter: Emitter, inputs: LayerInputsSpec) -> None:
    spec, packer = emitter.spec, emitter.packer
    projected = Projected((inputs.projection,), len(spec.layers) * inputs.width)
    emitter.project(emitter.norm("", None), "", [projected], {"scale": spec.hidden**-0.5})
    gains = packer.add_vector(packer.read_vector([f"{inputs.projection_norm}.weight"], inputs.width) + spec.norm_offset)
    emitter.add(ops.MIX_LAYER_INPUTS, inputs=inputs.width, result_width=projected.outputs, vector=gains)


def _add_layer_input(emitter: Emitter, inputs: LayerInputsSpec, index: int) -> None:
    prefix = emitter.spec.layer_prefix(index)
    emitter.project(emitter.norm(prefix, None), prefix, [Projected((inputs.gate,), inputs.width)], {})
    gated: OperationFields = {"kind": ops.GATE_LAYER_INPUT, "inputs": inputs.width, "values_at": index * inputs.width}
    emitter.add_to_residual(gated | {"epilogue": EPILOGUES[inputs.activation]}, prefix, inputs.output, inputs.norm)
