"""Refuses a model that cannot fit in memory, before its weights are downloaded or loaded."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from warmchat.errors import StartupError
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.memory import free_memory
from warmchat.models.quantise.int4 import int4_bytes
from warmchat.models.spec.families import optional_spec
from warmchat.models.spec.feed_forward import LAYER_INPUT_TABLE
from warmchat.models.weights import fp8
from warmchat.sizes import format_size

AS_STORED = "stored"  # the precision of a checkpoint whose weights the fused runner keeps as they are
FUSED_PRECISIONS = (AS_STORED, "int8", "int4")
FLOAT_FILES = ("F32", "F16", "BF16", fp8.LABEL)  # values of `Checkpoint.quantisation` whose weights are read as floats
BYTES_PER_PARAMETER = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1.03}  # the last has scales too
PACKING_BYTES = 6  # for each value of the tensor that is being packed: as it is stored, and in float32
HEADROOM = 1.1  # for activations and the smallest useful KV cache
COMFORTABLE_SHARE = 0.75  # of free memory; weights that need more leave too little for long chats


@dataclass(frozen=True)
class LoadPlan:
    checkpoint: Checkpoint
    precision: str
    alternatives: Sequence[str] = ()  # other precisions that could run it on this device, the best first
    has_fused_layers: bool = False  # on CUDA: the weights go there one by one, and quantised ones stay so

    @property
    def is_fused(self) -> bool:
        return self.precision in FUSED_PRECISIONS

    @property
    def label(self) -> str:
        return _label(self.checkpoint, self.precision)


def _label(checkpoint: Checkpoint, precision: str) -> str:
    return str(checkpoint.quantisation) if precision == AS_STORED else precision


def weight_bytes(checkpoint: Checkpoint, precision: str) -> int:
    """The memory that the loaded weights take. It is worked out from the config, so it needs no weight files."""
    skeleton = checkpoint.skeleton
    tables = {skeleton.embedding, f"{LAYER_INPUT_TABLE}.weight"} & skeleton.shapes.keys()
    packing = PACKING_BYTES * max(skeleton.size(name) for name in skeleton.shapes if name not in tables)
    if precision == AS_STORED:
        return max(checkpoint.stored_bytes, packing)
    parameters, width = skeleton.parameters, _bytes_per_parameter(checkpoint, precision)
    is_tied = skeleton.head in skeleton.tied
    if is_tied and checkpoint.lora and checkpoint.lora.unties_head:
        parameters, is_tied = parameters + skeleton.size(skeleton.head), False
    if precision in FUSED_PRECISIONS:
        on_disk = sum(map(skeleton.size, tables - {skeleton.embedding} if is_tied else tables))  # a tied head is held
        return int(max((parameters - on_disk) * width, packing))
    return int(parameters * width)


def _bytes_per_parameter(checkpoint: Checkpoint, precision: str) -> float:
    if precision == "int4" and (spec := optional_spec(checkpoint.config)):
        return int4_bytes(spec) / spec.matrix_values
    return BYTES_PER_PARAMETER[precision]


def comfortable_precision(checkpoint: Checkpoint, precisions: Sequence[str], budget: int | None = None) -> str:
    """The first that fits the budget, or the free host memory, with room to spare; else the first of the smallest."""
    sizes = {precision: HEADROOM * weight_bytes(checkpoint, precision) for precision in precisions}
    limit = max(COMFORTABLE_SHARE * (budget or free_memory("cpu")), min(sizes.values()))
    return next(precision for precision, size in sizes.items() if size <= limit)


def check_fit(plans: Sequence[LoadPlan], device: str) -> None:
    """Raise unless the models fit in the device's free memory together. The first is the main model."""
    free = free_memory(device)
    if (needed := needed_bytes(plans)) > free:
        where = f"on {device}" if device.startswith("cuda") else "in memory"
        raise StartupError(
            f"{_names(plans)} does not fit {where}: it needs {format_size(needed)} at {_precisions(plans)}, "
            f"and {format_size(free)} is free; {_advice(plans, free)} (--no-memory-check tries anyway)"
        )
    if device.startswith("cuda"):
        for plan in plans:
            _check_conversion(plan, device)


def needed_bytes(plans: Sequence[LoadPlan], precision: str | None = None) -> int:
    return int(HEADROOM * sum(_plan_bytes(plan, precision or plan.precision) for plan in plans))


def _plan_bytes(plan: LoadPlan, precision: str) -> int:
    if plan.has_fused_layers and plan.checkpoint.quantisation not in (None, *FLOAT_FILES):
        return plan.checkpoint.gpu_bytes
    return weight_bytes(plan.checkpoint, precision)


def _names(plans: Sequence[LoadPlan]) -> str:
    return " with the draft model ".join(plan.checkpoint.name for plan in plans)


def _precisions(plans: Sequence[LoadPlan]) -> str:
    return " and ".join(dict.fromkeys(plan.label for plan in plans))


def _advice(plans: Sequence[LoadPlan], free: int) -> str:
    main = plans[0]
    if len(plans) > 1 and needed_bytes([main]) <= free:
        return f"it would fit without --draft-model, in {format_size(needed_bytes([main]))}"
    shared = [each for each in main.alternatives if all(each in plan.alternatives for plan in plans)]
    for precision in shared:
        if (needed := needed_bytes(plans, precision)) <= free:
            flag = "auto" if precision == AS_STORED else precision
            return f"it would fit with --precision {flag}, in {format_size(needed)}"
    smallest = min([main.precision, *main.alternatives], key=lambda each: needed_bytes([main], each))
    parameters = main.checkpoint.skeleton.parameters
    fitting = parameters * free / needed_bytes([main], smallest)
    label = _label(main.checkpoint, smallest)
    return f"about {_count(fitting)} parameters would fit at {label}, and this model has {_count(parameters)}"


def _count(parameters: float) -> str:
    if parameters >= 1e9:
        return f"{parameters / 1e9:.1f}B"
    return f"{parameters / 1e6:.0f}M" if parameters >= 1e6 else f"{parameters / 1e3:.0f}K"


def _check_conversion(plan: LoadPlan, device: str) -> None:
    """Weights go to a GPU straight from their mapped files, unless they must first be converted on the host."""
    checkpoint, stored = plan.checkpoint, plan.checkpoint.config.dtype
    is_ready = not checkpoint.quantisation and stored in (None, getattr(torch, plan.precision))
    if is_ready or plan.has_fused_layers or can_stay_quantised(checkpoint):
        return
    if (needed := weight_bytes(checkpoint, plan.precision)) > (free := free_memory("cpu")):
        raise StartupError(
            f"{checkpoint.name} needs {format_size(needed)} of host memory on its way to {device}, to be converted to "
            f"{plan.precision}, and {format_size(free)} is free; a copy saved in {plan.precision} would need none"
        )
