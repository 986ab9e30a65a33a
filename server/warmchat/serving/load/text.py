"""Builds the parts of a loaded model that turn messages into prompts and tokens into text. It needs no torch."""

from datetime import date
from typing import Any

from warmchat.constraints.grammar import GrammarCompiler
from warmchat.errors import StartupError, first_line
from warmchat.output.vocabulary import Vocabulary
from warmchat.prompt.builder import PromptBuilder
from warmchat.prompt.multimodal.inputs import MultimodalInputs
from warmchat.prompt.template.render import Template
from warmchat.prompt.tokenizer import PromptTokenizer, TokenizerCache
from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import Message
from warmchat.protocol.options import Options
from warmchat.serving.job import build_job
from warmchat.serving.load.generation_config import end_token_ids, sampling_defaults
from warmchat.serving.model import LoadedModel
from warmchat.serving.options import resolve
from warmchat.settings import Settings


def text_fields(
    settings: Settings,
    tokenizer: Any,
    template: Template,
    context: int,
    token_count: int,
    generation_config: dict[str, Any],
    multimodal: MultimodalInputs | None = None,
) -> dict[str, Any]:
    """The fields of a `LoadedModel` that do not depend on what computes it."""
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    if multimodal and multimodal.image_encoder:
        template.image_text = multimodal.image_encoder.in_template
    prompt_tokenizer = PromptTokenizer(backend, template.text + template.image_text, tokenizer.unk_token)
    vocabulary = Vocabulary(backend)
    format_ends = [backend.token_to_id(token) for token in template.format.end_tokens]
    end_tokens = end_token_ids(generation_config.get("eos_token_id"), tokenizer.eos_token_id, format_ends)
    system_prompt, assistants = settings.system_prompt, settings.named_assistants
    return {
        "name": settings.model,
        "context": context,
        "token_count": token_count,
        "prompts": PromptBuilder(
            template, prompt_tokenizer, context, system_prompt, token_count, multimodal, assistants
        ),
        "vocabulary": vocabulary,
        "end_tokens": end_tokens,
        "grammars": GrammarCompiler(vocabulary, token_count, end_tokens, template.format.text),
        "response_parser": tokenizer.get_response_parser if template.response_template else None,
        "defaults": settings.default_options.over(sampling_defaults(generation_config)),
    }


def check_first_turn(model: LoadedModel, defaults: Options) -> None:
    """Build a one-word turn, so that a template or default that would refuse every turn stops the start instead."""
    greeting = Message(id="", parent="", turn="", role="user", content="Hi")
    try:
        model.prompts.build([greeting], Options(), date.today(), TokenizerCache())
    except Refusal as refusal:
        raise StartupError(f"cannot build even a one-word prompt: {str(refusal).removeprefix('messages: ')}") from None
    try:
        options = resolve(defaults, {}, model.defaults)
        prompt = model.prompts.build([greeting], options, date.today(), TokenizerCache())
        build_job(model, prompt, options).new_detokenizer()
    except Refusal as refusal:
        raise StartupError(f"--default-options: {str(refusal).removeprefix('options.')}") from None
    except ValueError as error:
        raise StartupError(f"the tokenizer's response_template cannot be used: {first_line(error)}") from None
