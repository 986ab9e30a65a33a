"""Plans a load's memory from its checkpoints, and refuses one that does not fit."""

from collections.abc import Sequence
from dataclasses import replace

from warmchat.errors import DoesNotFit, StartupError
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.memory import COMFORTABLE_SHARE
from warmchat.runners.choice import AS_STORED, RunnerChoice, best_choice
from warmchat.runners.cuda.toolchain import triton_obstacle
from warmchat.runners.interface import Runner, fast_parts
from warmchat.runners.selection import resolve_device
from warmchat.serving.load.memory_plan import MemoryPlan, ModelMemory, Room, room_on, with_kv_sizes
from warmchat.serving.load.weight_memory import conversion_bytes, needed_bytes
from warmchat.serving.pool.budget import Share
from warmchat.settings import Settings
from warmchat.sizes import format_size


def find_room(settings: Settings, share: Share | None = None) -> Room:
    return room_on(resolve_device(settings.device), settings, share)


def plan_models(checkpoints: Sequence[Checkpoint], settings: Settings, room: Room) -> MemoryPlan:
    """Plan a model, and its draft model if one follows it. It needs only their configs.

    Within a budget the plan does not depend on which other models are loaded, so every load of a model is the same.
    """
    choices = [best_choice(each, room.device, settings.precision, settings.without) for each in checkpoints]
    if settings.kv_precision == "int8":  # a draft model keeps its own
        choices[0] = choices[0].with_int8_kv()
    plan = plan_choices([_comfortable(choice, room) for choice in choices], room)
    # A budget must hold all of --kv-memory. Free memory need not, as a CPU commits the pool only as it fills.
    return replace(plan, model=replace(plan.model, kv=settings.kv_memory or 0)) if room.is_budget else plan


def plan_choices(choices: Sequence[RunnerChoice], room: Room) -> MemoryPlan:
    parts = [ModelMemory(each.checkpoint.name, needed_bytes(each), 0, each, conversion_bytes(each)) for each in choices]
    return MemoryPlan(room, parts[0], next(iter(parts[1:]), None))


def _comfortable(choice: RunnerChoice, room: Room) -> RunnerChoice:
    """For `auto` on the CPU kernels: the most accurate precision that leaves room to spare, or else the smallest."""
    if not choice.uses_cpu_kernels or choice.asked != "auto":
        return choice
    sizes = {precision: needed_bytes(choice.at(precision)) for precision in choice.alternatives}
    limit = max(COMFORTABLE_SHARE * room.size, min(sizes.values()))
    return choice.at(next(precision for precision, size in sizes.items() if size <= limit))


def with_kv(plan: MemoryPlan, runners: Sequence[Runner], context: int, requested: int | None) -> MemoryPlan:
    """`with_kv_sizes`, for runners that may be fallbacks of the planned ones."""
    choices = [_as_loaded(*pair) for pair in zip(plan.choices, runners, strict=True)]
    plan = replace(plan_choices(choices, plan.room), head=plan.head, tower=plan.tower)
    return with_kv_sizes(plan, runners, context, requested)


def _as_loaded(choice: RunnerChoice, runner: Runner) -> RunnerChoice:
    if choice.is_fused and runner.name != "fused":
        choice = choice.fallback()
    lost_kernels = choice.uses_cpu_kernels and runner.precision != choice.label
    lost_layers = choice.has_fused_layers and not fast_parts(runner).get("layers")
    return choice.fallback() if lost_kernels or lost_layers else choice


def check_fit(plan: MemoryPlan) -> None:
    """Refuse a plan that does not fit, and say what would."""
    room = plan.room
    if not room.is_enforced:
        return
    if not plan.fits:
        names = " with the draft model ".join(part.name for part in plan.parts)
        where = f"on {room.device}" if room.device.startswith("cuda") else "in memory"
        labels = " and ".join(dict.fromkeys(choice.label for choice in plan.choices))
        total, size = format_size(plan.total), format_size(room.size)
        needs = f"it needs {total} at {labels}" if labels else f"its weights are {total}"
        has = f"all models together have {size} (--model-memory)" if room.is_budget else f"{size} is free"
        if room.device.startswith("cuda") and (obstacle := triton_obstacle()):
            needs += f" on plain torch ({obstacle})"
        cause = f"{names} does not fit {where}: {needs}, and {has}"
        advice = f"{_advice(plan)} (--no-memory-check tries anyway)"
        if plan.model.weights <= room.size:  # the model itself fits, and a flag has asked for too much beside it
            raise StartupError(f"{cause}; {advice}")
        raise DoesNotFit(room.device, cause, advice)
    for part in plan.parts:
        # Within a budget, unloading other models may yet free host memory. Each runner's own check follows that.
        if part.choice and part.conversion > room.on_host and not room.is_budget:
            precision = part.choice.precision
            raise DoesNotFit(
                room.device,
                f"{part.name} needs {format_size(part.conversion)} of host memory on its way to {room.device}, to be "
                f"converted to {precision}, and {format_size(room.on_host)} is free",
                f"a copy saved in {precision} would need none",
            )


def _advice(plan: MemoryPlan) -> str:
    if not (main := plan.model.choice):
        return "choose a smaller quantisation or model"
    kv = plan.total - plan.weights
    if plan.weights < plan.room.size:
        return f"it would fit with a --kv-memory below {format_size(plan.room.size - plan.weights)}"
    if (plan.draft or plan.head) and (needed := plan.model.weights + kv) <= plan.room.size:
        return f"it would fit without {'--draft-model' if plan.draft else 'its draft head'}, in {format_size(needed)}"
    shared = [each for each in main.alternatives if all(each in choice.alternatives for choice in plan.choices)]
    for precision in shared:
        if (needed := sum(needed_bytes(choice.at(precision)) for choice in plan.choices) + kv) <= plan.room.size:
            flag = "auto" if precision == AS_STORED else precision
            return f"it would fit with --precision {flag}, in {format_size(needed)}"
    smallest = min([main, *map(main.at, main.alternatives)], key=needed_bytes)
    parameters = main.checkpoint.skeleton.parameters
    fitting = parameters * max(0, plan.room.size - kv) / needed_bytes(smallest)
    at = f"{smallest.label} beside --kv-memory" if kv else smallest.label
    return f"about {_count(fitting)} parameters would fit at {at}, and this model has {_count(parameters)}"


def _count(parameters: float) -> str:
    if parameters >= 1e9:
        return f"{parameters / 1e9:.1f}B"
    return f"{parameters / 1e6:.0f}M" if parameters >= 1e6 else f"{parameters / 1e3:.0f}K"
