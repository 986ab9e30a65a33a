"""The program that reads a model's tokenizer, template and defaults, and prints them as JSON. `loading.py` runs it.

The readers of model files import torch, which the server would otherwise keep in memory for nothing.
"""

import json
import sys
from typing import Any

from warmchat.errors import StartupError
from warmchat.models.files.locate import without_weights
from warmchat.models.tokenizer.loading import load_tokenizer
from warmchat.models.tokenizer.wrapper import settings_of
from warmchat.prompt.template.needs import check_needs_no_template
from warmchat.prompt.template.sources import PLAIN, find_source
from warmchat.serving.load.generation_config import end_token_ids, read_generation_config


def read(name: str, revision: str | None, chat_template: str | None) -> dict[str, Any]:
    with without_weights(name, revision) as checkpoint:
        tokenizer = load_tokenizer(checkpoint)
        generation_config = read_generation_config(checkpoint, tokenizer.backend_tokenizer)
        if not (tokenizer.chat_template or chat_template):
            check_needs_no_template(checkpoint, tokenizer, end_token_ids(generation_config.get("eos_token_id")))
        preamble = checkpoint.container.preamble
    return {
        "backend": tokenizer.backend_tokenizer.to_str(),
        "settings": settings_of(tokenizer),
        "given_template": chat_template and find_source(tokenizer, chat_template, PLAIN),
        "generation_config": generation_config,
        "preamble": preamble,
    }


if __name__ == "__main__":
    try:
        result = read(*json.load(sys.stdin))
    except StartupError as error:
        result = {"problem": str(error)}
    print("\n" + json.dumps(result))  # on a line of its own, whatever a library has printed
