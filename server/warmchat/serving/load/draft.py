"""Loads a draft model: the one that `--draft-model` names, or under `auto` a small one where it promises a gain."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from datetime import date
from functools import partial
from typing import Any

import numpy as np

from warmchat.cache.interface import Cache
from warmchat.models.progress import Progress
from warmchat.output.vocabulary import Vocabulary
from warmchat.prompt.template.render import Template
from warmchat.prompt.tokenizer import PromptTokenizer, TokenizerCache
from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import Message
from warmchat.protocol.options import Options
from warmchat.runners.cpu.runner import FusedRunner
from warmchat.runners.interface import Runner
from warmchat.runners.threads import default_threads
from warmchat.sampling.gumbel import gumbel_two_best
from warmchat.serving.load.memory_plan import MemoryPlan, ModelMemory, reserve
from warmchat.serving.load.profiling import DeviceTurn, time_one_token
from warmchat.serving.load.record import find_record
from warmchat.serving.load.record_key import record_key
from warmchat.serving.local_model import LoadedDraft, LocalModel
from warmchat.serving.pool.budget import Share
from warmchat.serving.text_translation import DraftText
from warmchat.settings import AUTO_DRAFT_MODEL, Settings

log = logging.getLogger(__name__)

AUTO_BYTES, AUTO_KV_BYTES = 200 << 20, 64 << 20  # all that the automatic draft model takes, and its KV's part of that
# Its step reads about 90MB, and pays only beside a step that takes several times as long.
MIN_TARGET_BYTES, MAX_STEP_COST = 600 << 20, 0.2
AS_DRAFT = "itself"  # its own `draft_model`, so that a server of this model never takes its record, which lacks much


def may_gain(model: LocalModel, plan: MemoryPlan) -> bool:
    """Whether to load the automatic draft model. It has been measured only on the fused CPU runner."""
    return model.runner.name == "fused" and plan.model.weights >= MIN_TARGET_BYTES


def has_same_tokens(target_tokenizer: Any, draft_tokenizer: Any) -> bool:
    """A family's larger models may have a few more control tokens."""
    target, draft = target_tokenizer.get_vocab(), draft_tokenizer.get_vocab()
    return len(target.items() ^ draft.items()) <= len(target) // 100


def draft_text(tokenizer: Any, size: int) -> DraftText:
    backend, template = tokenizer.backend_tokenizer, Template(tokenizer, None)
    backend.no_truncation()
    backend.no_padding()
    vocabulary = Vocabulary(backend)
    prompts = PromptTokenizer(backend, template.text, tokenizer.unk_token)
    return DraftText(vocabulary, vocabulary.noise_keys(size), partial(_build_prompt, template, prompts))


def _build_prompt(template: Template, tokenizer: PromptTokenizer, messages: list[Message]) -> list[int] | None:
    try:
        text = template.render(messages, "", date.today(), tokenizer.escape, Options())
    except Refusal:
        return None
    return tokenizer.encode(text, TokenizerCache())


def measured_draft(
    name: str,
    context: int | None,
    runner: Runner,
    cache: Cache,
    text: DraftText | None,
    target: LocalModel,
    device_turn: DeviceTurn,
) -> LoadedDraft:
    """Time its step against the target's, and run its first-use costs now, not in a reply."""
    step_cost = time_one_token(runner, cache, device_turn) / target.step_time
    noise_keys = text.noise_keys if text else target.noise_keys
    gumbel_two_best(np.zeros(runner.vocabulary, np.float32), 1.0, 0, 0, noise_keys)
    if text:
        text.build_prompt([Message(id="", parent="", turn="", role="user", content="Hi")])
    return LoadedDraft(name, runner, cache, context or target.context, step_cost, text)


def with_auto_draft(
    model: LocalModel, settings: Settings, plan: MemoryPlan, share: Share | None, device_turn: DeviceTurn
) -> LocalModel:
    """It takes only memory that is spare, so it never unloads another model."""
    spare = share.spare() if share and plan.room.is_budget else plan.room.size - plan.total
    if spare < AUTO_BYTES or not may_gain(model, plan):
        return model
    reserve(replace(plan, draft=ModelMemory(AUTO_DRAFT_MODEL, AUTO_BYTES - AUTO_KV_BYTES, AUTO_KV_BYTES)), share)
    own = {"model": AUTO_DRAFT_MODEL, "precision": "int4", "kv_precision": "auto", "draft_model": AS_DRAFT}
    own_settings = settings.model_copy(update=own | dict.fromkeys(("revision", "step_tokens", "image_tokens")))
    load_draft = partial(load_auto_draft, model, own_settings, device_turn)
    return replace(model, load_draft=load_draft, notes={"draft": f"{AUTO_DRAFT_MODEL}, loading in the background"})


def load_auto_draft(
    target: LocalModel, settings: Settings, device_turn: DeviceTurn, progress: Progress
) -> LoadedDraft | None:
    """`settings` are its own. None if its step turns out to be too slow. Raises `StartupError`."""
    runner, tokenizer, context = _open_auto_draft(settings, progress)
    with ExitStack() as unless_kept:
        unless_kept.callback(runner.close)
        progress("Warming up", 0, 0)
        text, cache = draft_text(tokenizer, runner.vocabulary), runner.open_cache(AUTO_KV_BYTES)
        unless_kept.callback(cache.close)
        progress("Warming up", 0, 0)
        draft = measured_draft(settings.model, context, runner, cache, text, target, device_turn)
        if draft.step_cost > MAX_STEP_COST:
            log.info("The draft model is not used, as its step takes %.0f%% of the model's", 100 * draft.step_cost)
            return None
        unless_kept.pop_all()
    return draft


def _open_auto_draft(settings: Settings, progress: Progress) -> tuple[Runner, Any, int | None]:
    key = record_key(settings)
    if (record := find_record(key, settings.cache_dir)) and (packed := record.facts.packed.open(settings.cache_dir)):
        tokenizer, facts = record.tokenizer(), record.facts
        return (
            FusedRunner(packed, facts.precision, settings.threads or default_threads()),
            tokenizer,
            facts.contexts.longest,
        )
    from warmchat.serving.load.runner_loading import load_and_record_draft  # here, as it needs torch

    return load_and_record_draft(settings, progress)
