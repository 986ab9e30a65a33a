"""Loads a model from its record. It repeats no check, and imports no torch."""

from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace

from warmchat.heap import release_freed_memory
from warmchat.models.memory import COMFORTABLE_SHARE
from warmchat.models.progress import Progress
from warmchat.prompt.multimodal.inputs import MultimodalInputs
from warmchat.prompt.template.render import Template
from warmchat.runners.cpu.runner import FusedRunner
from warmchat.runners.cpu_only import is_surely_cpu
from warmchat.runners.threads import default_threads
from warmchat.serving.load.assembly import (
    assemble,
    for_other_model,
    profiled,
    quieten_libraries,
    set_step_tokens,
    with_banner,
)
from warmchat.serving.load.draft import with_auto_draft
from warmchat.serving.load.images import has_room_for_tower
from warmchat.serving.load.late_images import late_images
from warmchat.serving.load.memory_plan import MemoryPlan, ModelMemory, reserve, room_on, with_kv_sizes
from warmchat.serving.load.profiling import StepCosts, time_one_token, with_measured_head
from warmchat.serving.load.record import Facts, Record, find_record
from warmchat.serving.load.record_key import record_key
from warmchat.serving.load.text import check_first_turn
from warmchat.serving.local_model import LoadedHead, LocalModel
from warmchat.serving.pool.budget import Share
from warmchat.settings import DRAFT_MODES, Settings

# A step that now takes less than this share of its recorded time shows that the machine was busy then.
WAS_BUSY = 0.7
WARM_UP_STEPS = 3


def load_recorded(settings: Settings, progress: Progress, share: Share | None) -> LocalModel | None:
    """None if the model must be loaded from its checkpoint, which also explains whatever is wrong."""
    if settings.soft_prompt or settings.draft_model not in DRAFT_MODES or not is_surely_cpu(settings.device):
        return None
    if not (record := find_record(record_key(settings, share), settings.cache_dir)):
        return None
    facts = record.facts
    if not (facts.tokenizer_settings["chat_template"] or settings.chat_template):
        return None
    if not (plan := _plan(facts, settings, share)):
        return None
    quieten_libraries(settings)
    progress("Loading weights", 0, 0)
    with ExitStack() as on_failure:
        if not (model := _load(record, plan, settings, progress, share, on_failure)):
            return None
        on_failure.pop_all()
    return model


def _plan(facts: Facts, settings: Settings, share: Share | None) -> MemoryPlan | None:
    """None unless there is as much room as the recorded choices need."""
    room = room_on("cpu", settings, share)
    kv = (settings.kv_memory or 0) if room.is_budget else 0
    plan = MemoryPlan(room, ModelMemory(settings.model, facts.memory, kv), head=facts.head.size if facts.head else 0)
    if facts.has_smaller_precision and facts.memory > COMFORTABLE_SHARE * room.size:
        return None
    if (room.is_enforced and not plan.fits) or (facts.images and not has_room_for_tower(facts.images.size, plan)):
        return None
    return replace(plan, tower=facts.images.size if facts.images else 0)


def _load(
    record: Record, plan: MemoryPlan, settings: Settings, progress: Progress, share: Share | None, on_failure: ExitStack
) -> LocalModel | None:
    facts, is_other = record.facts, share is not None and not share.is_default
    context = facts.contexts.choose(settings.context, is_limit=is_other)
    packed, packed_head = (
        facts.packed.open(settings.cache_dir),
        facts.head and facts.head.packed.open(settings.cache_dir),
    )
    if not packed or (facts.head and not packed_head):
        return None
    tokenizer = record.tokenizer()
    template = Template(tokenizer, settings.chat_template, preamble=facts.preamble)
    if is_other:
        settings = for_other_model(settings, template, context)
    reserve(plan, share)
    threads, has_int8_kv = settings.threads or default_threads(), settings.kv_precision == "int8"
    runner = on_failure.enter_context(closing(FusedRunner(packed, facts.precision, threads, has_int8_kv)))
    set_step_tokens(runner, settings.step_tokens)
    head = None
    if facts.head and packed_head and (own := packed_head.spec.draft_head):
        attached = runner.add_head(packed_head, record.head_vectors)
        head = LoadedHead(facts.head.name, attached, facts.head.size, own.target_hidden)
    images = late_images(facts, tokenizer, runner, settings)
    if images.encoder:
        on_failure.callback(images.encoder.close)

    progress("Warming up", 0, 0)
    reserve(plan := with_kv_sizes(plan, [runner], context, settings.kv_memory), share)
    multimodal = MultimodalInputs(images.encoder, {}, facts.embedding_width, images.why_off)
    parts = tokenizer, template, runner, context, facts.fingerprint, facts.generation_config
    model = assemble(settings, *parts, None, multimodal, [plan.model.kv])
    on_failure.callback(model.cache.close)
    check_first_turn(model, settings.default_options)
    turn = share.device.turn if share else nullcontext
    step = time_one_token(runner, model.cache, turn, WARM_UP_STEPS)
    if facts.costs and step >= WAS_BUSY * facts.costs.step:
        model = profiled(model, settings, turn, StepCosts(step, facts.costs.token))
    else:
        model = profiled(model, settings, turn)
        record.with_costs(model).save(settings.cache_dir)
    if head:
        model = with_measured_head(model, head, turn)
    elif settings.draft_model == "auto":
        model = with_auto_draft(model, settings, plan, share, turn)
    release_freed_memory()
    return with_banner(replace(model, details=facts.details), facts.notes | images.notes)
