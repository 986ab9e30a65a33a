"""Loads the chat model that the settings name, and warms it up."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.utils import logging as transformers_logging

from warmchat.errors import StartupError
from warmchat.heap import release_freed_memory
from warmchat.logs import gather_library_logs
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.draft_heads.find import head_in_checkpoint, head_in_file, is_head
from warmchat.models.draft_heads.weights import HeadWeights
from warmchat.models.files.folder import ADAPTER_WEIGHTS
from warmchat.models.files.locate import find_checkpoint
from warmchat.models.files.merged_adapter import check_not_merged_yet
from warmchat.models.files.sentence_modules import is_embedding_model
from warmchat.models.progress import Progress
from warmchat.models.tokenizer.loading import load_tokenizer
from warmchat.prompt.multimodal.inputs import MultimodalInputs
from warmchat.prompt.multimodal.soft_prompts import embedding_width, load_soft_prompts
from warmchat.prompt.template.needs import check_needs_no_template
from warmchat.prompt.template.render import Template
from warmchat.runners.choice import RunnerChoice
from warmchat.runners.interface import Accelerated, Runner
from warmchat.runners.selection import select_runner, startup_errors
from warmchat.sampling.params import SamplingParams
from warmchat.sampling.sampler import choose
from warmchat.serving.load.cpu_fallback import on_gpu_or_cpu
from warmchat.serving.load.draft import (
    AUTO_BYTES,
    AUTO_KV_BYTES,
    draft_text,
    has_same_tokens,
    load_auto_draft,
    may_gain,
    measured_draft,
)
from warmchat.serving.load.generation_config import end_token_ids, read_generation_config
from warmchat.serving.load.head import load_head, with_measured_head
from warmchat.serving.load.images import load_images
from warmchat.serving.load.kv_memory import add_tiers, open_caches
from warmchat.serving.load.plan import (
    MemoryPlan,
    ModelMemory,
    Room,
    check_fit,
    find_room,
    plan_choices,
    plan_models,
    with_kv,
)
from warmchat.serving.load.profiling import DeviceTurn, profile_steps, size_batches
from warmchat.serving.load.text import check_first_turn, text_fields
from warmchat.serving.local_model import LoadedDraft, LocalModel
from warmchat.serving.parser_choice import describe_format
from warmchat.serving.pool.budget import Share
from warmchat.settings import AUTO_DRAFT_MODEL, DRAFT_MODES, Settings

DEFAULT_CONTEXT = 4096  # for a model whose config states none

STEP_SECONDS = 1.0  # the target for a CPU step's length, which is about the longest that a cancel waits


def reserve(plan: MemoryPlan, share: Share | None) -> None:
    """Take the plan's memory from the budget, if there is one. It blocks until other models have made room."""
    if share and plan.room.is_budget:
        share.reserve(min(plan.total, plan.room.size))
        if plan.room.device.startswith("cuda"):
            torch.cuda.empty_cache()  # torch still holds the memory of the models that were unloaded


def load_runner(choice: RunnerChoice, settings: Settings, progress: Progress) -> Runner:
    """Each runner that is tried must fit in the memory that is free by then, which may be less than a budget says."""
    check_not_merged_yet(choice.checkpoint)
    runner = select_runner(
        choice,
        threads=settings.threads,
        cache_dir=settings.cache_dir,
        progress=progress,
        without=settings.without,
        before_load=lambda tried: check_fit(plan_choices([tried], find_room(settings))),
    )
    if tokens := settings.step_tokens:
        if tokens > runner.step_tokens and not isinstance(runner, Accelerated):
            runner.close()
            problem = f"the {runner.name} runner takes at most {runner.step_tokens} on {runner.device}"
            raise StartupError(f"--step-tokens {tokens}: {problem}")
        runner.step_tokens = tokens
    return runner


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
        may_open=share.is_allowed if share and not share.is_default else lambda _: True,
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


def context_length(checkpoint: Checkpoint, requested: int | None, *, is_limit: bool) -> int:
    """The context to serve. One that is longer than the model's own is refused, or with `is_limit` cut to that."""
    # T5 defaults to its trained length. It accepts more, but its encoder runs in one step that blocks other turns.
    trained = getattr(checkpoint.config, "n_positions", None)
    context = requested or checkpoint.container.default_context or checkpoint.context or trained or DEFAULT_CONTEXT
    if checkpoint.context and context > checkpoint.context:
        if is_limit or not requested:
            return checkpoint.context
        raise StartupError(f"--context {context} is more than the {checkpoint.context} tokens of {checkpoint.name}")
    return context


def _banner_notes(checkpoint: Checkpoint, settings: Settings) -> dict[str, str]:
    notes = {"revision": settings.revision} if settings.revision else {}
    if separate := checkpoint.separate_adapter:
        notes["adapter"] = f"{checkpoint.name}, merged into {separate.base_name}"
    elif checkpoint.adapter_folder:
        notes["adapter"] = f"{checkpoint.adapter_folder / ADAPTER_WEIGHTS}, merged into the weights beside it"
    return notes


def assemble(
    settings: Settings,
    tokenizer: Any,
    template: Template,
    runner: Runner,
    context: int,
    fingerprint: str,
    generation_config: dict[str, Any],
    draft_runner: Runner | None = None,
    multimodal: MultimodalInputs | None = None,
    kv_sizes: Sequence[int] = (),
) -> LocalModel:
    """Open the runners' KV caches, and build what turns messages into prompts and tokens into text."""
    (cache, *draft_caches), context = open_caches([runner, *filter(None, [draft_runner])], settings, context, kv_sizes)
    add_tiers(cache, runner, fingerprint, settings, context)
    fields = text_fields(settings, tokenizer, template, context, runner.vocabulary, generation_config, multimodal)
    return LocalModel(
        **fields,
        fingerprint=fingerprint,
        runner=runner,
        cache=cache,
        noise_keys=fields["vocabulary"].noise_keys(runner.vocabulary),
        draft=LoadedDraft("", draft_runner, draft_caches[0], context, 1.0, None) if draft_runner else None,
    )


def _profiled(model: LocalModel, settings: Settings, device_turn: DeviceTurn) -> LocalModel:
    runner = model.runner
    costs = profile_steps(runner, model.cache, device_turn)
    choose(np.zeros(runner.vocabulary, np.float32), SamplingParams(1.0, noise_keys=model.noise_keys), 0)  # compiles it
    sizes = size_batches(runner, model.cache, model.context, costs.step)
    runner.shared_step_tokens = min(settings.prefill_chunk or sizes.prefill_chunk, runner.step_tokens)
    max_running = settings.max_running or sizes.max_running
    step_seconds = None if settings.step_tokens or runner.device.startswith("cuda") else STEP_SECONDS
    return replace(
        model, step_time=costs.step, token_cost=costs.token, max_running=max_running, step_seconds=step_seconds
    )


def _with_named_draft(model: LocalModel, checkpoint: Checkpoint, tokenizer: Any, device_turn: DeviceTurn) -> LocalModel:
    assert model.draft
    runner, cache, own_tokenizer = model.draft.runner, model.draft.cache, load_tokenizer(checkpoint)
    if not (model.cache.capabilities.can_rewind and cache.capabilities.can_rewind):
        raise StartupError("--draft-model: a model that needs the stock runner cannot speculate or draft")
    text = None if has_same_tokens(tokenizer, own_tokenizer) else draft_text(own_tokenizer, runner.vocabulary)
    draft = measured_draft(checkpoint, runner, cache, text, model, device_turn)
    return replace(model, draft=draft, notes={"draft": draft.name})


def _with_auto_draft(
    model: LocalModel, settings: Settings, plan: MemoryPlan, share: Share | None, device_turn: DeviceTurn
) -> LocalModel:
    """It takes only memory that is spare, so it never unloads another model."""
    spare = share.spare() if share and plan.room.is_budget else plan.room.size - plan.total
    if spare < AUTO_BYTES or not may_gain(model, plan):
        return model
    reserve(replace(plan, draft=ModelMemory(AUTO_DRAFT_MODEL, AUTO_BYTES - AUTO_KV_BYTES, AUTO_KV_BYTES)), share)

    def load(choice: RunnerChoice, progress: Progress) -> Runner:
        return load_runner(choice, settings.model_copy(update={"step_tokens": None}), progress)

    load_draft = partial(load_auto_draft, model, settings, load, device_turn)
    return replace(model, load_draft=load_draft, notes={"draft": f"{AUTO_DRAFT_MODEL}, loading in the background"})


def _for_other_model(settings: Settings, template: Template, context: int) -> Settings:
    """Adapt the flags to a model other than `--model`: drop template arguments that it lacks, and cap the context."""
    arguments = template.known_arguments(settings.default_options.template_args or {})
    options = settings.default_options.model_copy(update={"template_args": arguments or None})
    return settings.model_copy(update={"default_options": options, "context": settings.context and context})


def _device_turns(device: str, share: Share | None) -> tuple[DeviceTurn, DeviceTurn]:
    """The device locks to hold around all of a load's work on the device, and around each timed step.

    On a CPU only the timed steps pause other models. On CUDA the whole load does, because no other thread may
    synchronise with the device while a graph is being captured.
    """
    turn = share.device.turn if share else nullcontext
    return (turn, nullcontext) if device.startswith("cuda") else (nullcontext, turn)


def quieten_libraries(settings: Settings) -> None:
    if settings.log_format == "json":
        gather_library_logs()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()


def load_model(settings: Settings, progress: Progress, share: Share | None = None) -> LocalModel:
    quieten_libraries(settings)
    model, reason = on_gpu_or_cpu(partial(_load_on_device, progress), settings, share)
    return replace(model, notes=model.notes | {"GPU": f"not in use, as {reason}"}) if reason else model


def _load_on_device(progress: Progress, settings: Settings, share: Share | None) -> LocalModel:
    room, is_other = find_room(settings, share), share is not None and not share.is_default

    def check_kind(checkpoint: Checkpoint) -> None:
        if is_other and is_embedding_model(checkpoint):
            raise StartupError(f"{checkpoint.name} is an embedding model, for POST /v1/embeddings")

    def check(checkpoint: Checkpoint) -> None:
        check_kind(checkpoint)
        check_fit(plan_models([checkpoint], settings, room))

    check_kind(checkpoint := find_model(settings, progress, room, share, check))
    context = context_length(checkpoint, settings.context, is_limit=is_other)
    tokenizer = load_tokenizer(checkpoint)
    generation_config = read_generation_config(checkpoint, tokenizer.backend_tokenizer)
    for_encoder = checkpoint.config.is_encoder_decoder
    if not (tokenizer.chat_template or settings.chat_template or for_encoder):
        check_needs_no_template(checkpoint, tokenizer, end_token_ids(generation_config.get("eos_token_id")))
    template = Template(
        tokenizer, settings.chat_template, for_encoder=for_encoder, preamble=checkpoint.container.preamble
    )
    if is_other:
        settings = _for_other_model(settings, template, context)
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
            model = _profiled(model, settings, step_turn)
            if head:
                model = with_measured_head(model, head, step_turn)
            elif draft_runner:
                model = _with_named_draft(model, checkpoints[1], tokenizer, step_turn)
        if settings.draft_model == "auto" and not head:
            model = _with_auto_draft(model, settings, plan, share, step_turn)
        on_failure.pop_all()
    notes = _banner_notes(checkpoint, settings) | images.notes | {"tool calls": describe_format(model)} | model.notes
    return replace(model, notes=notes)
