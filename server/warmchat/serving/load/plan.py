"""The memory plan of a load: what a model and its draft model take, the room that they have, and the refusal."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from warmchat.errors import DoesNotFit, StartupError
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.memory import free_host_memory, free_memory
from warmchat.runners.choice import AS_STORED, RunnerChoice, best_choice
from warmchat.runners.cuda.toolchain import triton_obstacle
from warmchat.runners.interface import Runner, fast_parts
from warmchat.runners.selection import resolve_device
from warmchat.serving.load.kv_memory import size_kv
from warmchat.serving.load.weight_memory import conversion_bytes, needed_bytes
from warmchat.serving.pool.budget import Share
from warmchat.settings import Settings
from warmchat.sizes import format_size

COMFORTABLE_SHARE = 0.75  # of the room; weights that need more leave too little for long chats


@dataclass(frozen=True)
class Room:
    """The memory that a load may take: the budget that all models share, or else what is free on the device."""

    device: str
    size: int
    is_budget: bool
    on_host: int  # free host memory
    is_enforced: bool  # false with --no-memory-check


@dataclass(frozen=True)
class ModelMemory:
    name: str
    weights: int  # with headroom for activations
    kv: int = 0  # with recurrent states; see `with_kv`
    choice: RunnerChoice | None = None  # None for an embedding model, or a GGUF of which only the size is known
    conversion: int = 0  # host memory that the weights pass through on their way to a GPU


@dataclass(frozen=True)
class MemoryPlan:
    room: Room
    model: ModelMemory
    draft: ModelMemory | None = None
    head: int = 0  # the weights of a draft head
    tower: int = 0  # a vision tower, which is loaded when the first image comes

    @property
    def parts(self) -> list[ModelMemory]:
        return [self.model, self.draft] if self.draft else [self.model]

    @property
    def choices(self) -> list[RunnerChoice]:
        return [part.choice for part in self.parts if part.choice]

    @property
    def weights(self) -> int:
        return self.head + self.tower + sum(part.weights for part in self.parts)

    @property
    def total(self) -> int:
        return self.weights + sum(part.kv for part in self.parts)

    @property
    def fits(self) -> bool:
        return self.total <= self.room.size


def find_room(settings: Settings, share: Share | None = None) -> Room:
    """With no `share`, the load may have whatever is free now."""
    free = free_memory(device := resolve_device(settings.device))
    budget = share.total(free) if share else 0
    return Room(device, budget or free, bool(budget), free_host_memory(), not settings.no_memory_check)


def plan_models(checkpoints: Sequence[Checkpoint], settings: Settings, room: Room) -> MemoryPlan:
    """Plan a model, and its draft model if one follows it. It needs only their configs.

    Within a budget the plan does not depend on which other models are loaded, so every load of a model is the same.
    """
    choices = [best_choice(each, room.device, settings.precision, settings.without) for each in checkpoints]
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
    """Complete the plan once its runners have loaded, as only a runner knows what a token's KV and a state take."""
    choices = [_as_loaded(*pair) for pair in zip(plan.choices, runners, strict=True)]
    plan = replace(plan_choices(choices, plan.room), head=plan.head, tower=plan.tower)
    budget = plan.room.size if plan.room.is_budget else None
    sizes = size_kv(runners, context, requested, budget, plan.weights, unloaded=plan.tower)
    model, *drafts = (replace(part, kv=size) for part, size in zip(plan.parts, sizes, strict=True))
    return replace(plan, model=model, draft=next(iter(drafts), None))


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
