"""Loads the model that the settings name, sizes its cache, and warms it up."""

import json
import logging
from contextlib import suppress
from datetime import date
from typing import Any

from transformers import AutoTokenizer
from transformers.utils import logging as transformers_logging

from warmchat.cache.interface import Cache
from warmchat.engine.sampling import Sampling, choose
from warmchat.errors import StartupError, first_line
from warmchat.generation.encoder import Encoder, Memo
from warmchat.generation.generator import LoadedModel
from warmchat.generation.prompt import PromptBuilder
from warmchat.generation.template import Template
from warmchat.generation.vocabulary import Vocabulary
from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import Message
from warmchat.protocol.options import Options
from warmchat.runners.checkpoint import Checkpoint, Progress, find_checkpoint
from warmchat.runners.choose import choose_runner, free_memory
from warmchat.runners.interface import Runner, Segment
from warmchat.settings import Settings

log = logging.getLogger(__name__)

UNSTATED_CONTEXT = 4096
UNSTATED_TEMPERATURE = 0.7
LEAST_CONTEXT = 8
CPU_KV_MEMORY = 2 << 30


def _tokenizer(checkpoint: Checkpoint) -> Any:
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:  # a damaged file raises whatever its parser does
        raise StartupError(f"cannot load the tokenizer of {checkpoint.name}: {first_line(error)}") from error
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise StartupError(f"model {checkpoint.name!r} needs a tokenizer.json")
    return tokenizer


def _generation_config(checkpoint: Checkpoint) -> dict[str, Any]:
    with suppress(FileNotFoundError):
        try:
            return dict(json.loads((checkpoint.folder / "generation_config.json").read_bytes()))
        except (ValueError, TypeError) as error:
            raise StartupError(f"cannot read generation_config.json of {checkpoint.name}: {error}") from error
    return {}


def _model_defaults(config: dict[str, Any]) -> Options:
    given = {name: config[name] for name in ("temperature", "top_k", "top_p", "min_p") if name in config}
    if config.get("do_sample") is False:
        given["temperature"] = 0
    try:
        return Options.parse(given).over(Options(temperature=UNSTATED_TEMPERATURE))
    except Refusal as refusal:
        raise StartupError(f"the model's generation_config.json has a bad {refusal}") from None


def _end_tokens(*sources: int | list[int] | None) -> frozenset[int]:
    listed = [source if isinstance(source, list) else [source] for source in sources]
    return frozenset(token for tokens in listed for token in tokens if token is not None)


def _open_cache(runner: Runner, settings: Settings, context: int) -> tuple[Cache, int]:
    """The cache, and the context that it can hold."""
    memory = settings.kv_memory
    if memory is None:
        free = free_memory(runner.device)
        roomy = max(CPU_KV_MEMORY, (context + 64) * runner.token_bytes)
        memory = min(roomy, free // 2) if runner.device == "cpu" else free * 3 // 4
    try:
        cache = runner.open_cache(memory)
    except (OSError, RuntimeError, OverflowError) as error:
        raise StartupError(f"--kv-memory: cannot set aside {memory >> 20}MB: {first_line(error)}") from error
    if cache.capacity >= context:
        return cache, context
    wanted = f"a context of {context} needs --kv-memory {((context + 64) * runner.token_bytes >> 20) + 1}MB"
    if settings.context or cache.capacity < LEAST_CONTEXT:
        raise StartupError(f"the KV cache holds only {cache.capacity} tokens: {wanted}")
    log.warning("The context is cut to the %d tokens that the KV cache holds: %s", cache.capacity, wanted)
    return cache, cache.capacity


def _warm_up(model: LoadedModel) -> None:
    greeting = Message(id="", parent="", turn="", role="user", content="Hi")
    try:
        tokens = model.prompts.build([greeting], Options(), date.today(), Memo()).tokens[: model.runner.step_tokens]
    except Refusal as refusal:
        raise StartupError(f"cannot build even a one-word prompt: {str(refusal).removeprefix('messages: ')}") from None
    lease = model.cache.acquire(tokens, b"", "")
    assert lease
    choose(model.runner.submit([Segment(tokens, 0, lease.pages)]).collect()[0], Sampling(temperature=1), 0)
    model.cache.release(lease, [])


def assemble(
    settings: Settings,
    tokenizer: Any,
    template: Template,
    runner: Runner,
    context: int,
    fingerprint: str,
    generation_config: dict[str, Any],
) -> LoadedModel:
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    cache, context = _open_cache(runner, settings, context)
    encoder = Encoder(backend, template.source, tokenizer.unk_token)
    return LoadedModel(
        name=settings.model,
        fingerprint=fingerprint,
        context=context,
        runner=runner,
        cache=cache,
        prompts=PromptBuilder(template, encoder, context, settings.system_prompt, runner.vocabulary),
        vocabulary=Vocabulary(backend),
        end_tokens=_end_tokens(generation_config.get("eos_token_id"), tokenizer.eos_token_id),
        defaults=settings.default_options.over(_model_defaults(generation_config)),
    )


def load_model(settings: Settings, progress: Progress) -> LoadedModel:
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    checkpoint = find_checkpoint(settings.model, progress)
    context = settings.context or checkpoint.context or UNSTATED_CONTEXT
    if context > (checkpoint.context or context):
        raise StartupError(f"--context {context} is more than the {checkpoint.context} tokens of {checkpoint.name}")
    tokenizer = _tokenizer(checkpoint)
    template = Template(tokenizer, settings.chat_template)
    config = {"eos_token_id": getattr(checkpoint.config, "eos_token_id", None)} | _generation_config(checkpoint)
    runner = choose_runner(
        checkpoint,
        device=settings.device,
        precision=settings.precision,
        context=context,
        threads=settings.threads,
        cache_dir=settings.cache_dir,
        progress=progress,
    )
    progress("Warming up", 0, 0)
    model = assemble(settings, tokenizer, template, runner, context, checkpoint.fingerprint, config)
    _warm_up(model)
    return model
