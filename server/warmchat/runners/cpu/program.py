"""Turns a `ModelSpec` into the fused step's table of operations."""

import numpy as np
from numpy.typing import NDArray

from warmchat.models.spec.draft_head import CENTROIDS, INPUT_PROJECTION, OUTPUT_PROJECTION, AssistantSpec, MtpSpec
from warmchat.models.spec.feed_forward import LayerInputsSpec, MlpSpec
from warmchat.models.spec.model import AttentionSpec, LayerSpec, ModelSpec
from warmchat.models.spec.projections import Projected
from warmchat.runners.cpu.attention_program import add_attention
from warmchat.runners.cpu.emitter import EPILOGUES, Emitter, OperationFields, Packer
from warmchat.runners.cpu.experts_program import add_expert_results, add_experts
from warmchat.runners.cpu.kernels import operations as ops
from warmchat.runners.cpu.recurrent_program import add_recurrent_mixer
from warmchat.runners.cpu.states import slot_floats
from warmchat.runners.cpu.streams_program import add_mix, add_ngrams

DEFAULT_FIELDS = dict.fromkeys(("vector", "rope", "gates_at", "input_order"), ops.ABSENT) | {"scale": 1.0}


def build_operations(spec: ModelSpec, packer: Packer) -> NDArray[np.void]:
    """The packer is given each tensor in the order in which a step reads them."""
    names = ops.OPERATION.names or ()
    emitter = Emitter(spec, packer)
    _add_model(emitter)
    assert emitter.state_floats == slot_floats(spec)
    defaults = DEFAULT_FIELDS | {"epsilon": spec.norm_epsilon}
    rows = [tuple((defaults | each).get(name, 0) for name in names) for each in emitter.operations]
    operations = np.array(rows, ops.OPERATION)
    writers = np.isin(operations["kind"], (ops.CONVOLVE, ops.SCAN)) | (operations["writes_kv"] == 1)
    operations["for_logits"][np.flatnonzero(writers).max(initial=-1) + 1 :] = 1
    return operations


def _add_model(emitter: Emitter) -> None:
    spec = emitter.spec
    if head := spec.draft_head:
        joined: OperationFields = {"inputs": 2 * head.target_hidden, "result_width": 2 * head.target_hidden}
        emitter.add_to_residual(joined | {"kind": ops.QUANTISE}, "", INPUT_PROJECTION, None)
    for index, rope in enumerate(spec.ropes):
        emitter.add(ops.ROTATIONS, rope=index, rotated=2 * len(rope.frequencies), scale=rope.scale)
    if spec.layer_inputs:
        _add_layer_inputs(emitter, spec.layer_inputs)
    if streams := spec.streams:
        emitter.add(ops.START_STREAMS, streams=streams.count, inputs=streams.count * spec.hidden)
    for index in range(len(spec.layers)):
        _add_layer(emitter, index)
    if streams:
        add_mix(emitter, streams, streams.final, is_final=True)
    if isinstance(head, AssistantSpec):
        _add_output(emitter, Projected((OUTPUT_PROJECTION,), head.target_hidden), {})
        if head.clusters:
            _add_output(emitter, Projected((CENTROIDS,), head.clusters, is_exact=True), {"epilogue": ops.LOGITS})
    if not isinstance(head, MtpSpec):
        logits = {"epilogue": ops.LOGITS, "scale": spec.logit_scale, "softcap": spec.logit_softcap or 0}
        _add_output(emitter, Projected((spec.head,), spec.vocabulary), logits)


def _add_layer(emitter: Emitter, index: int) -> None:
    spec = emitter.spec
    layer, prefix, streams = spec.layers[index], spec.layer_prefix(index), spec.streams
    if layer.ngrams:
        add_ngrams(emitter, layer.ngrams, prefix, sum(each.ngrams.width for each in spec.layers[:index] if each.ngrams))
    if mixer := layer.mixer:
        if streams:
            add_mix(emitter, streams, prefix + streams.before_mixer)
        norm = emitter.norm(prefix, layer.norms.before_attention)
        if isinstance(mixer, AttentionSpec):
            mixed = add_attention(emitter, mixer, index, norm)
        else:
            mixed = add_recurrent_mixer(emitter, mixer, prefix, norm)
        emitter.add_to_residual(mixed, prefix, mixer.output, layer.norms.after_attention, layer.norms.after_epsilon)
    if layer.mlp or layer.experts:
        if streams:
            add_mix(emitter, streams, prefix + streams.before_mlp)
        _add_feed_forward(emitter, layer, prefix)
    if spec.layer_inputs:
        _add_layer_input(emitter, spec.layer_inputs, index)
    if spec.takes_deep_embeddings:
        emitter.add(ops.ADD_LAYER_INPUT, inputs=spec.hidden, values_at=index * spec.hidden)
    if layer.output_scale:
        scale = float(emitter.packer.read_vector([prefix + layer.output_scale], 1))
        emitter.add(ops.SCALE_RESIDUAL, inputs=spec.hidden, scale=scale)


def _add_output(emitter: Emitter, projected: Projected, fields: OperationFields) -> None:
    """Two operations: the final norm, and a matmul."""
    spec, last = emitter.spec, {"logits_only": 1}
    norm = emitter.norm("", spec.final_norm, is_offset=spec.offsets_final_norm)
    emitter.project(norm | last, "", [projected], fields | last)


def _add_feed_forward(emitter: Emitter, layer: LayerSpec, prefix: str) -> None:
    mlp, experts, spec = layer.mlp, layer.experts, emitter.spec
    norm, after = emitter.norm(prefix, layer.norms.before_mlp), (layer.norms.after_mlp, layer.norms.after_epsilon)
    if experts is None:
        assert mlp
        emitter.add_to_residual(_add_gate_up(emitter, mlp, prefix, norm), prefix, mlp.down, *after)
        return
    add_experts(emitter, experts, prefix, norm)
    if mlp:
        emitter.project(_add_gate_up(emitter, mlp, prefix, norm), prefix, [Projected((mlp.down,), spec.hidden)], {})
    add_expert_results(emitter, experts, prefix, has_mlp=mlp is not None)
    emitter.add_product(prefix, *after)


def _add_gate_up(emitter: Emitter, mlp: MlpSpec, prefix: str, norm: OperationFields) -> OperationFields:
    """Returns the `make_input` of the down projection."""
    gates = mlp.width if mlp.is_gated else 0
    for matmul in emitter.project(norm, prefix, mlp.projected, {"result_width": mlp.width}, cut=gates):
        if matmul["first_output"] >= gates:  # the up projection, whose result takes the gate's place
            matmul |= {"epilogue": EPILOGUES[mlp.activation], "first_output": matmul["first_output"] - gates}
    return {"kind": ops.QUANTISE, "inputs": mlp.width, "result_width": mlp.width}


def _add_layer_inputs(emitter: Emitter, inputs: LayerInputsSpec) -> None:
    spec = emitter.spec
    projected = Projected((inputs.projection,), len(spec.layers) * inputs.width)
    emitter.project(emitter.norm("", None), "", [projected], {"scale": spec.hidden**-0.5})
    gains = emitter.gains("", inputs.projection_norm, inputs.width)
    emitter.add(ops.MIX_LAYER_INPUTS, inputs=inputs.width, result_width=projected.outputs, vector=gains)


def _add_layer_input(emitter: Emitter, inputs: LayerInputsSpec, index: int) -> None:
    prefix = emitter.spec.layer_prefix(index)
    emitter.project(emitter.norm(prefix, None), prefix, [Projected((inputs.gate,), inputs.width)], {})
    gated: OperationFields = {"kind": ops.GATE_LAYER_INPUT, "inputs": inputs.width, "values_at": index * inputs.width}
    emitter.add_to_residual(gated | {"epilogue": EPILOGUES[inputs.activation]}, prefix, inputs.output, inputs.norm)
