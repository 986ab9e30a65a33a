"""Loads a runner from a checkpoint, as the flags ask."""

from typing import Any

from warmchat.models.files.locate import find_checkpoint
from warmchat.models.files.merged_adapter import check_not_merged_yet
from warmchat.models.progress import Progress
from warmchat.models.tokenizer.loading import load_tokenizer
from warmchat.runners.choice import RunnerChoice, best_choice
from warmchat.runners.interface import Runner
from warmchat.runners.probe import closed_on_failure
from warmchat.runners.selection import select_runner
from warmchat.serving.load.assembly import set_step_tokens
from warmchat.serving.load.plan import check_fit, find_room, plan_choices
from warmchat.serving.load.record_key import record_key
from warmchat.serving.load.recording import make_record, noting_warnings
from warmchat.settings import Settings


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
    with closed_on_failure(runner):
        set_step_tokens(runner, settings.step_tokens)
    return runner


def load_and_record_draft(settings: Settings, progress: Progress) -> tuple[Runner, Any, int | None]:
    """`settings.model` as a draft model on the CPU: its runner, its tokenizer and its longest context."""
    with noting_warnings() as warnings:
        checkpoint = find_checkpoint(settings.model, progress, cache_dir=settings.cache_dir)
        key, choice = record_key(settings), best_choice(checkpoint, "cpu", settings.precision)
        runner = load_runner(choice, settings, progress)
    with closed_on_failure(runner):
        progress("Warming up", 0, 0)
        tokenizer = load_tokenizer(checkpoint)
        if (
            key
            and not warnings.has_any
            and (record := make_record(key, choice, runner, tokenizer, generation_config={}, notes={}))
        ):
            record.save(settings.cache_dir)
    return runner, tokenizer, checkpoint.context
