"""Works out how a model would run here, for `warmchat models`."""

from warmchat.commands.listed import NOT_ALL_HERE, Listed
from warmchat.commands.tables import print_table
from warmchat.errors import StartupError
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.files.locate import open_downloaded, previewed
from warmchat.models.files.on_disk import size_on_disk
from warmchat.models.files.sentence_modules import is_embedding_model
from warmchat.runners.forecast import forecast
from warmchat.runners.hf.sentence_encoder import can_fuse
from warmchat.runners.hf.vision.finding import tower_bytes
from warmchat.serving.load.assembly import quieten_libraries
from warmchat.serving.load.cpu_fallback import may_leave_gpu
from warmchat.serving.load.memory_plan import MemoryPlan, ModelMemory, Room
from warmchat.serving.load.plan import check_fit, find_room, plan_models
from warmchat.serving.load.weight_memory import encoder_bytes, needed_bytes
from warmchat.settings import Settings
from warmchat.sizes import format_size


def _plan(checkpoint: Checkpoint, settings: Settings, room: Room) -> MemoryPlan:
    """On the CPU, if a load would go there from `room`."""
    plan = _plan_in(room, checkpoint, settings)
    if not plan.fits and may_leave_gpu(settings, room.device):
        on_cpu = settings.model_copy(update={"device": "cpu"})
        return _plan_in(find_room(on_cpu), checkpoint, on_cpu)
    return plan


def _plan_in(room: Room, checkpoint: Checkpoint, settings: Settings) -> MemoryPlan:
    if is_embedding_model(checkpoint):
        size = encoder_bytes(checkpoint, may_fuse=can_fuse(checkpoint, room.device, settings.precision))
        return MemoryPlan(room, ModelMemory(checkpoint.name, size))
    return plan_models([checkpoint], settings, room)


def _runner(plan: MemoryPlan) -> tuple[str, list[str]]:
    """The runner with its precision, and why it is not a faster one."""
    if not (choice := plan.model.choice):
        return "embeddings", []
    expected = forecast(choice)
    layers = " with fused layers" if choice.has_fused_layers else ""
    return f"{expected.runner}{layers}, {choice.label}", expected.reasons


def _fit(plan: MemoryPlan) -> str:
    try:
        check_fit(plan)
    except StartupError as error:
        return f"no: {error}"
    return f"yes, in the {format_size(plan.room.size)} that is free"


def describe_model(settings: Settings) -> None:
    """It downloads no weights. The plan and the choice of runner are those that loading the model would make."""
    quieten_libraries(settings)
    room = find_room(settings)
    with previewed(settings.model, settings.revision) as (checkpoint, is_here):
        plan = _plan(checkpoint, settings, room)
        runner, reasons = _runner(plan)
        tower = tower_bytes(checkpoint, plan.choices[0].precision, settings.image_tokens) if plan.choices else 0
        rows = [
            ("files", f"{format_size(size_on_disk(checkpoint))}, {'on disk' if is_here else 'not downloaded'}"),
            ("device", room.device if plan.room == room else f"cpu, as it does not fit on {room.device}"),
            ("runner", runner),
            *(("slower", reason) for reason in reasons),
            ("memory", f"{format_size(plan.total)}{', and more for long chats' if plan.choices else ''}"),
            *([("images", f"{format_size(tower)} more, once one is sent")] if tower else []),
            ("fits", _fit(plan)),
        ]
    print_table(("model", settings.model), rows)


def listed_model(name: str, settings: Settings, room: Room) -> Listed:
    try:
        if not (checkpoint := open_downloaded(name)):
            return Listed(note=NOT_ALL_HERE)
        if not (checkpoint.can_generate or is_embedding_model(checkpoint)):
            return Listed()
        runner, _ = _runner(plan := _plan(checkpoint, settings, room))
        sizes = [plan.total, *(needed_bytes(each.at(other)) for each in plan.choices for other in each.alternatives)]
    except StartupError as error:
        return Listed.refused(error)
    answer = "no" if not plan.fits else "yes" if plan.room == room else "on the CPU only"
    note = f"{answer}, needs {format_size(plan.total)}"
    return Listed(format_size(size_on_disk(checkpoint)), runner, note, tuple(sizes), room.size)
