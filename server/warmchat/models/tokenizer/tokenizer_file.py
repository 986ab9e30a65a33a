"""Loads a tokenizer.json as it is written.

`AutoTokenizer` keeps only the file's vocabulary, and rebuilds the rest from the class that tokenizer_config.json names.
That loses steps that the model was trained with, such as SmolLM2's splitting of digits.
"""

import inspect
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers import TOKENIZER_MAPPING, TokenizersBackend
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

from warmchat.models.files.folder import read_json
from warmchat.models.spec.families import quirks_of

TOKENIZER_FILE, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
MATCHING_RULES = ("single_word", "lstrip", "rstrip", "normalized")


def load_tokenizer_file(folder: Path, config: Any) -> Any:
    """The files beside it name the tokens' roles, and may list further tokens."""
    options: dict[str, Any] = (
        {"fix_mistral_regex": True} if quirks_of(config.model_type).has_wrong_split_pattern else {}
    )
    tokenizer: Any = TokenizersBackend.from_pretrained(folder, **options)
    _name_default_roles(tokenizer, read_json(folder / TOKENIZER_CONFIG).get("tokenizer_class"), config)
    _restore_matching_rules(tokenizer.backend_tokenizer, read_json(folder / TOKENIZER_FILE).get("added_tokens", []))
    return tokenizer


def _name_default_roles(tokenizer: Any, class_name: str | None, config: Any) -> None:
    """Older checkpoints, such as GPT-2 and BART, leave the names of their BOS and EOS to the tokenizer's class."""
    if not (unnamed := [role for role in ROLES if role not in tokenizer.init_kwargs]):
        return
    named_class = tokenizer_class_from_name(class_name.removesuffix("Fast")) if class_name else None
    tokenizer_class: Any = named_class or TOKENIZER_MAPPING.get(type(config), None)
    parameters = inspect.signature(tokenizer_class or TokenizersBackend).parameters
    for role in unnamed:
        text = parameters[role].default if role in parameters else None
        if isinstance(text, str) and tokenizer.backend_tokenizer.token_to_id(text) is not None:
            tokenizer.add_special_tokens({role: text})


def _restore_matching_rules(backend: Tokenizer, written: list[dict[str, Any]]) -> None:
    """transformers lets tokenizer_config.json decide how an added token is matched, as whether it takes a space."""
    loaded = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    changed = [
        AddedToken(token.content, special=token.special or entry["special"], **rules)
        for entry in written
        if (token := loaded.get(entry["content"]))
        and (rules := {rule: entry[rule] for rule in MATCHING_RULES}) != {rule: getattr(token, rule) for rule in rules}
    ]
    backend.add_tokens(changed)


def match_control_tokens_anywhere(backend: Tokenizer, template: str) -> None:
    """Correct the control tokens that the file would spell out as text when they directly follow a word.

    Early Llama files normalise their special tokens, and so find `</s>` only after a space.
    """
    backend.add_tokens(
        [
            AddedToken(token.content, special=token.special, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for number, token in backend.get_added_tokens_decoder().items()
            if (token.special or (token.content.strip() and token.content in template))
            and (token.normalized or token.single_word)
            and number not in backend.encode(f"a{token.content}", add_special_tokens=False).ids
        ]
    )


def conflicting_id(tokenizer: Any, folder: Path, template: str) -> str | None:
    """How the two files disagree on the id of a token that could get into a prompt, if they do.

    transformers gives such a token a new id, for which the model has no trained embedding.
    """
    for listed_id, entry in read_json(folder / TOKENIZER_CONFIG).get("added_tokens_decoder", {}).items():
        text = entry["content"]
        is_used = not entry.get("special") or text in template or text in (tokenizer.bos_token, tokenizer.eos_token)
        if is_used and tokenizer.backend_tokenizer.token_to_id(text) != int(listed_id):
            return f"{TOKENIZER_CONFIG} gives {text!r:.40} the id {listed_id}, and {TOKENIZER_FILE} does not"
    return None
