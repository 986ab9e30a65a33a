"""The steps that turn a loaded runner into a model that can serve. They need no torch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from transformers.utils import logging as transformers_logging

from warmchat.errors import StartupError
from warmchat.logs import gather_library_logs
from warmchat.prompt.multimodal.inputs import MultimodalInputs
from warmchat.prompt.template.render import Template
from warmchat.runners.interface import Accelerated, Runner
from warmchat.sampling.params import SamplingParams
from warmchat.sampling.sampler import choose
from warmchat.serving.load.kv_memory import add_tiers, open_caches
from warmchat.serving.load.profiling import DeviceTurn, StepCosts, profile_steps, size_batches
from warmchat.serving.load.text import text_fields
from warmchat.serving.local_model import LoadedDraft, LocalModel
from warmchat.serving.parser_choice import describe_format
from warmchat.settings import Settings

STEP_SECONDS = 1.0  # the target for a CPU step's length, which is about the longest that a cancel waits


def set_step_tokens(runner: Runner, tokens: int | None) -> None:
    if tokens and tokens > runner.step_tokens and not isinstance(runner, Accelerated):
        problem = f"the {runner.name} runner takes at most {runner.step_tokens} on {runner.device}"
        raise StartupError(f"--step-tokens {tokens}: {problem}")
    runner.step_tokens = tokens or runner.step_tokens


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


def profiled(
    model: LocalModel, settings: Settings, device_turn: DeviceTurn, costs: StepCosts | None = None
) -> LocalModel:
    """Size its batches by what its steps cost, which is measured unless it is given."""
    runner = model.runner
    costs = costs or profile_steps(runner, model.cache, device_turn)
    choose(np.zeros(runner.vocabulary, np.float32), SamplingParams(1.0, noise_keys=model.noise_keys), 0)  # compiles it
    sizes = size_batches(runner, model.cache, model.context, costs.step)
    runner.shared_step_tokens = min(settings.prefill_chunk or sizes.prefill_chunk, runner.step_tokens)
    max_running = settings.max_running or sizes.max_running
    step_seconds = None if settings.step_tokens or runner.device.startswith("cuda") else STEP_SECONDS
    return replace(
        model, step_time=costs.step, token_cost=costs.token, max_running=max_running, step_seconds=step_seconds
    )


def for_other_model(settings: Settings, template: Template, context: int) -> Settings:
    """Adapt the flags to a model other than `--model`: drop template arguments that it lacks, and cap the context."""
    arguments = template.known_arguments(settings.default_options.template_args or {})
    options = settings.default_options.model_copy(update={"template_args": arguments or None})
    return settings.model_copy(update={"default_options": options, "context": settings.context and context})


def with_banner(model: LocalModel, notes: dict[str, str]) -> LocalModel:
    return replace(model, notes=notes | {"tool calls": describe_format(model)} | model.notes)


def quieten_libraries(settings: Settings) -> None:
    if settings.log_format == "json":
        gather_library_logs()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
