"""The operations of a mixture of experts."""

import torch

from warmchat.models.spec.feed_forward import ExpertsSpec
from warmchat.models.weights.experts import DOWN, first_parameter, gates_first
from warmchat.runners.cpu.emitter import EPILOGUES, Emitter, OperationFields, part_starts
from warmchat.runners.cpu.kernels import operations as ops


def add_experts(emitter: Emitter, experts: ExpertsSpec, prefix: str, norm: OperationFields) -> None:
    """`norm` makes the input of the layer's MLP. The experts' results stay in `Scratch.expert_product`."""
    hidden, packer = emitter.spec.hidden, emitter.packer
    sizes: OperationFields = {"experts": experts.count, "chosen": experts.chosen}
    router_norm = norm
    if experts.norms:
        gains = packer.read_vector([prefix + experts.norms.router], hidden) * hidden**-0.5
        router_norm, norm = norm | {"vector": packer.add_vector(gains)}, emitter.norm(prefix, experts.norms.before)
    emitter.project(router_norm, prefix, experts.projected, {})
    emitter.add(ops.ROUTE, **sizes, **_routing(emitter, experts, prefix))
    emitter.add(ops.GROUP_BY_EXPERT, **sizes)

    up = sizes | _matrix(emitter, experts, f"{prefix}{experts.module}.{first_parameter(experts)}", is_down=False)
    emitter.add(ops.NORM_FOR_EXPERTS, **up | {"vector": norm["vector"]})
    emitter.add(ops.EXPERT_MATMUL, epilogue=EPILOGUES[experts.activation], limit=experts.limit, **up)
    down = sizes | _matrix(emitter, experts, f"{prefix}{experts.module}.{DOWN}", is_down=True)
    emitter.add(ops.QUANTISE_FOR_EXPERTS, **down)
    emitter.add(ops.EXPERT_MATMUL, epilogue=ops.STORE, **down)


def add_expert_results(emitter: Emitter, experts: ExpertsSpec, prefix: str, *, has_mlp: bool) -> None:
    """Leaves their sum in `Scratch.product`, added to the MLP's result that is there."""
    fields: OperationFields = {"inputs": emitter.spec.hidden, "chosen": experts.chosen, "has_mlp": has_mlp}
    if norms := experts.norms:
        fields["vector"] = emitter.joined_gains(prefix, (norms.after, norms.after_mlp), emitter.spec.hidden)
    emitter.add(ops.SUM_EXPERTS, **fields)


def _routing(emitter: Emitter, experts: ExpertsSpec, prefix: str) -> OperationFields:
    """ROUTE's vector holds each expert's selection bias, and then each one's scale."""
    packer, count, starts = emitter.packer, experts.count, part_starts(experts.projected)
    bias = packer.read_vector([prefix + experts.selection_bias], count) if experts.selection_bias else None
    scales = packer.read_vector([prefix + experts.scales], count) if experts.scales else torch.ones(count)
    return {
        "vector": packer.add_vector(torch.cat([torch.zeros(count) if bias is None else bias, scales * experts.scale])),
        "result_width": starts[-1],
        "gates_at": starts[1] if experts.shared_gate else ops.ABSENT,
        "normalised": experts.normalised,
        "is_sigmoid": experts.is_sigmoid,
        "groups": experts.groups,
        "chosen_groups": experts.chosen_groups,
    }


def _matrix(emitter: Emitter, experts: ExpertsSpec, name: str, *, is_down: bool) -> OperationFields:
    packer, hidden = emitter.packer, emitter.spec.hidden
    inputs, outputs = (experts.width, hidden) if is_down else (hidden, experts.width)
    halves = 2 if experts.is_gated and not is_down else 1
    matrix = packer.add_experts(name, (experts.count, halves * outputs, inputs), is_gated=halves == 2)
    fields: OperationFields = {"inputs": inputs, "outputs": outputs, "format": matrix.format, "matrix": matrix.start}
    if packer.has(f"{name}_bias"):
        bias = packer.read_vector([f"{name}_bias"], experts.count * halves * outputs).view(experts.count, -1)
        is_interleaved = experts.is_transposed and halves == 2
        fields["vector"] = packer.add_vector((gates_first(bias) if is_interleaved else bias).flatten())
    return fields
