"""Loads a checkpoint's tokenizer, with the chat template from wherever its authors kept it."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from warmchat.errors import StartupError, first_line
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.files.folder import file_names, has_tokenizer, read_json
from warmchat.models.tokenizer.tokenizer_file import (
    TOKENIZER_FILE,
    conflicting_id,
    load_tokenizer_file,
    match_control_tokens_anywhere,
)

# In order of precedence. The last two belong to an image model's processor.
JSON_FILES_WITH_TEMPLATE = ("tokenizer_config.json", "chat_template.json", "processor_config.json")


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    """An adapter's own tokenizer and template are preferred to its base's, each on its own."""
    if (embedded := checkpoint.tokenizer()) is not None:
        return embedded
    source = next((folder for folder in checkpoint.folders if has_tokenizer(file_names(folder))), checkpoint.folder)
    config, names = checkpoint.whole_config, file_names(source)
    try:
        if TOKENIZER_FILE in names:
            tokenizer = load_tokenizer_file(source, config)
        else:  # the vocabulary is all that there is, so the tokenizer's class must supply the rest
            tokenizer = AutoTokenizer.from_pretrained(source, config=config, trust_remote_code=False)
    except Exception as error:  # a damaged file raises whatever its parser does
        cause = first_line(error) if has_tokenizer(names) else f"it has no {TOKENIZER_FILE}"
        raise StartupError(f"cannot load the tokenizer of {checkpoint.name}: {cause}") from error
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise StartupError(f"model {checkpoint.name!r} needs a {TOKENIZER_FILE}")
    for folder in checkpoint.folders:
        if template := (folder == source and tokenizer.chat_template) or template_in(folder):
            tokenizer.chat_template = template
            break
    if TOKENIZER_FILE in names:
        template_text = "".join(template.values()) if isinstance(template, dict) else template or ""
        if conflict := conflicting_id(tokenizer, source, template_text):
            raise StartupError(f"cannot load the tokenizer of {checkpoint.name}: {conflict}")
        match_control_tokens_anywhere(tokenizer.backend_tokenizer, template_text)
    return tokenizer


def template_in(folder: Path) -> str | dict[str, str] | None:
    """A folder's template, or its templates by name if it has several."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").is_file():
        try:
            named = {name: path.read_text("utf-8") for name, path in (paths | {"default": default}).items()}
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read the chat template in {folder}: {first_line(error)}") from error
        return named if paths else named["default"]
    for file in JSON_FILES_WITH_TEMPLATE:
        if template := read_json(folder / file).get("chat_template"):
            return {each["name"]: each["template"] for each in template} if isinstance(template, list) else template
    return None
