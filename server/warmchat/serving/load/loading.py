"""Loads the chat model that the settings name, and warms it up."""

from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from warmchat.errors import StartupError
from warmchat.heap import release_freed_memory
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.draft_heads.find import head_in_checkpoint, head_in_file, is_head
from warmchat.models.draft_heads.weights import HeadWeights
from warmchat.models.files.folder import ADAPTER_WEIGHTS
from warmchat.models.files.locate import find_checkpoint
from warmchat.models.files.sentence_modules import is_embedding_model
from warmchat.models.progress import Progress
from warmchat.models.tokenizer.loading import load_tokenizer
from warmchat.prompt.multimodal.inputs import MultimodalInputs
from warmchat.prompt.multimodal.soft_prompts import embedding_width, load_soft_prompts
from warmchat.prompt.template.needs import check_needs_no_template
from warmchat.prompt.template.render import Template
from warmchat.runners.selection import startup_errors
from warmchat.serving.load.assembly import assemble, for_other_model, profiled, quieten_libraries, with_banner
from warmchat.serving.load.contexts import Contexts
from warmchat.serving.load.cpu_fallback import on_gpu_or_cpu
from warmchat.serving.load.draft import (
    draft_text,
    has_same_tokens,
    measured_draft,
    with_auto_draft,
)
from warmchat.serving.load.generation_config import end_token_ids, read_generation_config
from warmchat.serving.load.head import load_head
from warmchat.serving.load.images import SWITCHED_OFF, load_images
from warmchat.serving.load.memory_plan import MemoryPlan, ModelMemory, Room, reserve
from warmchat.serving.load.plan import check_fit, find_room, plan_models, with_kv
from warmchat.serving.load.profiling import DeviceTurn, with_measured_head
from warmchat.serving.load.record import ImageFacts
from warmchat.serving.load.record_key import record_key
from warmchat.serving.load.recording import Warnings, make_record, noting_warnings
from warmchat.serving.load.runner_loading import load_runner
from warmchat.serving.load.text import check_first_turn
from warmchat.serving.local_model import LocalModel
from warmchat.serving.pool.budget import Share, may_open
from warmchat.settings import DRAFT_MODES, Settings


def find_model(
    settings: Settings, progress: Progress, room: Room, share: Share | None, check: Callable[[Checkpoint], None]
) -> Checkpoint:
    """Find or download `settings.model`. `check` can refuse it before its weights are downloaded."""
    return find_checkpoint(
        settings.model,
        progress,
        revision=settings.revision,
        cache_dir=settings.cache_dir,
        before_download=check,
        before_gguf_download=lambda size: check_fit(MemoryPlan(room, ModelMemory(settings.model, size))),
        may_open=may_open(share),
    )


def _find_named_draft(
    target: Checkpoint, settings: Settings, progress: Progress, room: Room
) -> Checkpoint | HeadWeights | None:
    if (name := settings.draft_model) in DRAFT_MODES:
        return None
    if head := head_in_file(name, target):
        return head
    draft = find_checkpoint(
        name,
        progress,
        cache_dir=settings.cache_dir,
        before_download=lambda draft: (
            None if is_head(draft) else check_fit(plan_models([target, draft], settings, room))
        ),
        before_gguf_download=lambda size: check_fit(MemoryPlan(room, ModelMemory(name, size))),
    )
    return head_in_checkpoint(draft, target) if is_head(draft) else draft


def _banner_notes(checkpoint: Checkpoint, settings: Settings) -> dict[str, str]:
    notes = {"revision": settings.revision} if settings.revision else {}
    if separate := checkpoint.separate_adapter:
        notes["adapter"] = f"{checkpoint.name}, merged into {separate.base_name}"
    elif checkpoint.adapter_folder:
        notes["adapter"] = f"{checkpoint.adapter_folder / ADAPTER_WEIGHTS}, merged into the weights beside it"
    return notes


def _with_named_draft(model: LocalModel, checkpoint: Checkpoint, tokenizer: Any, device_turn: DeviceTurn) -> LocalModel:
    assert model.draft
    runner, cache, own_tokenizer = model.draft.runner, model.draft.cache, load_tokenizer(checkpoint)
    if not (model.cache.capabilities.can_rewind and cache.capabilities.can_rewind):
        raise StartupError("--draft-model: a model that needs the stock runner cannot speculate or draft")
    text = None if has_same_tokens(tokenizer, own_tokenizer) else draft_text(own_tokenizer, runner.vocabulary)
    draft = measured_draft(checkpoint.name, checkpoint.context, runner, cache, text, model, device_turn)
    return replace(model, draft=draft, notes={"draft": draft.name})


def _device_turns(device: str, share: Share | None) -> tuple[DeviceTurn, DeviceTurn]:
    """The device locks to hold around all of a load's work on the device, and around each timed step.

    On a CPU only the timed steps pause other models. On CUDA the whole load does, because no other thread may
    synchronise with the device while a graph is being captured.
    """
    turn = share.device.turn if share else nullcontext
    return (turn, nullcontext) if device.startswith("cuda") else (nullcontext, turn)


def load_model(settings: Settings, progress: Progress, share: Share | None = None) -> LocalModel:
    quieten_libraries(settings)
    with noting_warnings() as warnings:
        model, reason = on_gpu_or_cpu(partial(_load_on_device, progress, warnings), settings, share)
    return replace(model, notes=model.notes | {"GPU": f"not in use, as {reason}"}) if reason else model


def _load_on_device(progress: Progress, warnings: Warnings, settings: Settings, share: Share | None) -> LocalModel:
    room, is_other = find_room(settings, share), share is not None and not share.is_default

    def check_kind(checkpoint: Checkpoint) -> None:
        if is_other and is_embedding_model(checkpoint):
            raise StartupError(f"{checkpoint.name} is an embedding model, for POST /v1/embeddings")

    def check(checkpoint: Checkpoint) -> None:
        check_kind(checkpoint)
        check_fit(plan_models([checkpoint], settings, room))

    check_kind(checkpoint := find_model(settings, progress, room, share, check))
    key = record_key(settings, share)  # before the files are read, so that a later change is noticed
    context = Contexts.of(checkpoint).choose(settings.context, is_limit=is_other)
    tokenizer = load_tokenizer(checkpoint)
    generation_config = read_generation_config(checkpoint, tokenizer.backend_tokenizer)
    for_encoder = checkpoint.config.is_encoder_decoder
    if not (tokenizer.chat_template or settings.chat_template or for_encoder):
        check_needs_no_template(checkpoint, tokenizer, end_token_ids(generation_config.get("eos_token_id")))
    template = Template(
        tokenizer, settings.chat_template, for_encoder=for_encoder, preamble=checkpoint.container.preamble
    )
    if is_other:
        settings = for_other_model(settings, template, context)
    soft_prompts = load_soft_prompts(settings.soft_prompt, checkpoint)
    named = _find_named_draft(checkpoint, settings, progress, room)
    checkpoints = [checkpoint, named] if isinstance(named, Checkpoint) else [checkpoint]

    plan = plan_models(checkpoints, settings, find_room(settings, share))  # a download may have taken minutes
    check_fit(plan)
    reserve(plan, share)
    device_turn, step_turn = _device_turns(room.device, share)
    with ExitStack() as on_failure:  # the server outlives a failed load, so its threads and files must be closed
        runners = []
        with device_turn():
            for choice in plan.choices:
                runners.append(on_failure.enter_context(closing(load_runner(choice, settings, progress))))
            runner, draft_runner = runners[0], next(iter(runners[1:]), None)
            named_head = named if isinstance(named, HeadWeights) else None
            if head := load_head(named_head, checkpoint, runner, plan, settings, progress):
                plan = replace(plan, head=head.size)
        images = load_images(checkpoint, tokenizer, runner, plan, settings)
        if images.encoder:
            on_failure.callback(images.encoder.close)
            plan = replace(plan, tower=images.size)

        progress("Warming up", 0, 0)
        notes, record = _banner_notes(checkpoint, settings), None
        if key and not (warnings.has_any or named or soft_prompts or (images.why_off and images is not SWITCHED_OFF)):
            image_facts = images.encoder and ImageFacts(markup=images.encoder.markup, size=images.size)
            facts = {"generation_config": generation_config, "notes": notes, "images": image_facts}
            record = make_record(key, plan.choices[0], runner, tokenizer, head, **facts)
        release_freed_memory()  # before the caches are sized from what is free
        with device_turn(), startup_errors(checkpoint.name, runner.device):
            plan = with_kv(plan, runners, context, settings.kv_memory)
        reserve(plan, share)  # outside the device lock, as it may wait for other models' replies
        multimodal = MultimodalInputs(images.encoder, soft_prompts, embedding_width(checkpoint), images.why_off)
        with device_turn(), startup_errors(checkpoint.name, runner.device):
            parts = tokenizer, template, runner, context, checkpoint.fingerprint, generation_config
            model = assemble(settings, *parts, draft_runner, multimodal, [part.kv for part in plan.parts])
            on_failure.callback(model.cache.close)
            check_first_turn(model, settings.default_options)
            model = profiled(model, settings, step_turn)
            if head:
                model = with_measured_head(model, head, step_turn)
            elif draft_runner:
                model = _with_named_draft(model, checkpoints[1], tokenizer, step_turn)
        if settings.draft_model == "auto" and not head:
            model = with_auto_draft(model, settings, plan, share, step_turn)
        on_failure.pop_all()
    if record:
        record.with_costs(model).save(settings.cache_dir)
    return with_banner(model, notes | images.notes)
