"""Tells a chat model that has lost its template from a base model, which never had one."""

import re
from pathlib import PurePath
from typing import Any

from warmchat.errors import StartupError
from warmchat.models.checkpoint import Checkpoint

# A family's base model usually has the same vocabulary as its chat model. With these markers, the chat model declares
# the marker as an end token and the base model does not.
DECLARED_BY_CHAT_MODELS = ("<|im_end|>", "<|eot_id|>", "<|eot|>")
# With these, both may declare the same end tokens.
OTHER_TURN_MARKERS = (
    *("<|im_start|>", "<|start_header_id|>", "<start_of_turn>", "<|turn>", "[INST]", "<|user|>", "<|assistant|>"),
    *("<|start_of_role|>", "<|channel|>", "<|START_OF_TURN_TOKEN|>", "<end_of_utterance>", "<|end_of_turn|>"),
    "<｜Assistant｜>",  # noqa: RUF001
)
CHAT_WORDS = frozenset({"instruct", "chat", "it", "sft", "dpo", "thinking"})
BASE_WORDS = frozenset({"base", "pt"})


def check_needs_no_template(checkpoint: Checkpoint, tokenizer: Any, end_tokens: frozenset[int]) -> None:
    """Refuse a model that has no chat template, unless the plain template suits it.

    `end_tokens` are those of its generation config.
    """
    ids = {
        marker: token
        for marker in (*DECLARED_BY_CHAT_MODELS, *OTHER_TURN_MARKERS)
        if (token := tokenizer.backend_tokenizer.token_to_id(marker)) is not None
    }
    # Guessed end tokens, as a GGUF's are, would be the same for a base model.
    declared = {tokenizer.eos_token_id, *(() if checkpoint.container.guesses_end_tokens else end_tokens)}
    if checkpoint.container.is_chat_model:
        problem = "has no chat template in Jinja, and Ollama's own kind cannot be run"
    elif ids and not _is_base_model(_name_words(checkpoint), ids, declared):
        problem = f"has no chat template, but its vocabulary has turn markers such as {next(iter(ids))}"
    else:
        return
    source = checkpoint.container.template_source()
    raise StartupError(
        f"{checkpoint.name} {problem}: serve it as --model with --chat-template FILE, or with the Hugging Face name "
        f"of the model that it was made from{f', such as --chat-template {source}' if source else ''}, "
        "or with --chat-template plain if it is a base model"
    )


def _is_base_model(name_words: set[str], markers: dict[str, int], end_tokens: set[int]) -> bool:
    if name_words & CHAT_WORDS:
        return False
    turn_ends = {markers[marker] for marker in DECLARED_BY_CHAT_MODELS if marker in markers}
    return turn_ends.isdisjoint(end_tokens) if turn_ends else bool(name_words & BASE_WORDS)


def _name_words(checkpoint: Checkpoint) -> set[str]:
    names = [PurePath(checkpoint.name).name, *checkpoint.container.own_names]
    if checkpoint.separate_adapter:
        names.append(PurePath(checkpoint.separate_adapter.base_name).name)
    return set(re.findall("[a-z]+", " ".join(names).lower()))
