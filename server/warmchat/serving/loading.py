"""Loads the model that the settings name, and warms it up."""

import json
from contextlib import suppress
from dataclasses import replace
from datetime import date
from typing import Any

from transformers import AutoTokenizer
from transformers.utils import logging as transformers_logging

from warmchat.constraints.grammar import GrammarCompiler
from warmchat.errors import StartupError, first_line
from warmchat.logs import gather_library_logs
from warmchat.models.checkpoint import Checkpoint, Progress, find_checkpoint
from warmchat.output.vocabulary import Vocabulary
from warmchat.prompt.builder import PromptBuilder
from warmchat.prompt.multimodal.images import load_image_encoder
from warmchat.prompt.multimodal.inputs import MultimodalInputs
from warmchat.prompt.multimodal.soft_prompts import load_soft_prompts
from warmchat.prompt.template import Template
from warmchat.prompt.tokenizer import PromptTokenizer, TokenizerCache
from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import Message
from warmchat.protocol.options import Options
from warmchat.runners.interface import Runner
from warmchat.runners.selection import choose_runner
from warmchat.serving.job import build_job
from warmchat.serving.kv_memory import add_tiers, open_caches
from warmchat.serving.model import LoadedDraft, LoadedModel
from warmchat.serving.options import resolve
from warmchat.serving.profiling import profile_steps
from warmchat.settings import Settings

UNSTATED_CONTEXT = 4096
UNSTATED_TEMPERATURE = 0.7
DRAFT_TOKENS = 15
MODEL_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def _tokenizer(checkpoint: Checkpoint) -> Any:
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:  # a damaged file raises whatever its parser does
        raise StartupError(f"cannot load the tokenizer of {checkpoint.name}: {first_line(error)}") from error
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise StartupError(f"model {checkpoint.name!r} needs a tokenizer.json")
    if not tokenizer.chat_template:  # image models may keep theirs with the processor
        tokenizer.chat_template = _json_file(checkpoint, "chat_template.json").get("chat_template")
    return tokenizer


def _json_file(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    with suppress(FileNotFoundError):
        try:
            return dict(json.loads((checkpoint.folder / name).read_bytes()))
        except (ValueError, TypeError) as error:
            raise StartupError(f"cannot read {name} of {checkpoint.name}: {error}") from error
    return {}


def _model_defaults(config: dict[str, Any]) -> Options:
    given = {name: config[name] for name in MODEL_OPTIONS if name in config}
    if config.get("do_sample") is False:
        given["temperature"] = 0
    try:
        return Options.parse(given).over(Options(temperature=UNSTATED_TEMPERATURE, draft_tokens=DRAFT_TOKENS))
    except Refusal as refusal:
        raise StartupError(f"the model's generation_config.json has a bad {refusal}") from None


def _end_tokens(*sources: int | list[int] | None) -> frozenset[int]:
    listed = [source if isinstance(source, list) else [source] for source in sources]
    return frozenset(token for tokens in listed for token in tokens if token is not None)


def _try_a_turn(model: LoadedModel, defaults: Options) -> None:
    greeting = Message(id="", parent="", turn="", role="user", content="Hi")
    try:
        model.prompts.build([greeting], Options(), date.today(), TokenizerCache())
    except Refusal as refusal:
        raise StartupError(f"cannot build even a one-word prompt: {str(refusal).removeprefix('messages: ')}") from None
    try:
        options = resolve(defaults, {}, model.defaults)
        build_job(
            model, model.prompts.build([greeting], options, date.today(), TokenizerCache()), options
        ).new_detokenizer()
    except Refusal as refusal:
        raise StartupError(f"--default-options: {str(refusal).removeprefix('options.')}") from None
    except ValueError as error:
        raise StartupError(f"the tokenizer's response_template cannot be used: {first_line(error)}") from None


def _runner(checkpoint: Checkpoint, settings: Settings, context: int, progress: Progress) -> Runner:
    return choose_runner(
        checkpoint,
        device=settings.device,
        precision=settings.precision,
        context=context,
        threads=settings.threads,
        cache_dir=settings.cache_dir,
        progress=progress,
        without=settings.without,
    )


def _draft_checkpoint(name: str, tokenizer: Any, progress: Progress) -> Checkpoint:
    checkpoint = find_checkpoint(name, progress)
    ours, theirs = tokenizer.get_vocab(), _tokenizer(checkpoint).get_vocab()
    # A family's larger models may have a few more control tokens.
    if len(ours.items() ^ theirs.items()) > len(ours) // 100:
        raise StartupError(f"--draft-model: {name} does not have the same tokenizer as the model")
    return checkpoint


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
) -> LoadedModel:
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    (cache, *draft_caches), context = open_caches([runner, *filter(None, [draft_runner])], settings, context)
    add_tiers(cache, runner, fingerprint, settings, context)
    template.takes_images = bool(multimodal and multimodal.image_encoder)
    encoder = PromptTokenizer(backend, template.text, tokenizer.unk_token)
    vocabulary = Vocabulary(backend)
    end_tokens = _end_tokens(generation_config.get("eos_token_id"), tokenizer.eos_token_id)
    is_declared = getattr(tokenizer, "response_template", None) and settings.chat_template is None
    return LoadedModel(
        name=settings.model,
        fingerprint=fingerprint,
        context=context,
        runner=runner,
        cache=cache,
        prompts=PromptBuilder(template, encoder, context, settings.system_prompt, runner.vocabulary, multimodal),
        vocabulary=vocabulary,
        end_tokens=end_tokens,
        grammars=GrammarCompiler(vocabulary, runner.vocabulary, end_tokens),
        response_parser=tokenizer.get_response_parser if is_declared else None,
        defaults=settings.default_options.over(_model_defaults(generation_config)),
        draft=LoadedDraft(draft_runner, draft_caches[0], context) if draft_runner else None,
    )


def load_model(settings: Settings, progress: Progress) -> LoadedModel:
    if settings.log_format == "json":
        gather_library_logs()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    checkpoint = find_checkpoint(settings.model, progress)
    trained = getattr(checkpoint.config, "n_positions", None)  # T5 can read more, but all in one long step
    context = settings.context or checkpoint.context or trained or UNSTATED_CONTEXT
    if context > (checkpoint.context or context):
        raise StartupError(f"--context {context} is more than the {checkpoint.context} tokens of {checkpoint.name}")
    tokenizer = _tokenizer(checkpoint)
    template = Template(tokenizer, settings.chat_template, for_encoder=checkpoint.config.is_encoder_decoder)
    soft_prompts = load_soft_prompts(settings.soft_prompt, checkpoint)
    config = {"eos_token_id": getattr(checkpoint.config, "eos_token_id", None)}
    config |= _json_file(checkpoint, "generation_config.json")
    small = _draft_checkpoint(settings.draft_model, tokenizer, progress) if settings.draft_model else None
    runner = _runner(checkpoint, settings, context, progress)
    draft_runner = _runner(small, settings, context, progress) if small else None
    image_encoder = load_image_encoder(
        checkpoint, tokenizer, runner.device, runner.precision, settings.max_image_pixels
    )
    progress("Warming up", 0, 0)
    multimodal = MultimodalInputs(image_encoder, soft_prompts)
    model = assemble(
        settings, tokenizer, template, runner, context, checkpoint.fingerprint, config, draft_runner, multimodal
    )
    _try_a_turn(model, settings.default_options)
    costs, draft = profile_steps(runner, model.cache), model.draft
    if draft and small:
        if not (model.cache.capabilities.can_rewind and draft.cache.capabilities.can_rewind):
            raise StartupError("--draft-model: a model that needs the stock runner cannot speculate or draft")
        step_cost = profile_steps(draft.runner, draft.cache).step / costs.step
        draft = replace(draft, context=min(draft.context, small.context or context), step_cost=step_cost)
    return replace(model, token_cost=costs.row, draft=draft)
