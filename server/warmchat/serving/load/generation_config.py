"""Reads the sampling defaults and end tokens that a model's authors chose."""

import logging
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from warmchat.models.files.folder import NATIVE_OPTIONS, read_json
from warmchat.protocol.errors import Refusal
from warmchat.protocol.options import Options

if TYPE_CHECKING:
    from warmchat.models.checkpoint import Checkpoint

log = logging.getLogger(__name__)

DEFAULT_TEMPERATURE = 0.7
DEFAULT_DRAFT_TOKENS = 15
SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# Other servers and trainers switch these off with zero or a negative number. We switch them off with these values.
SWITCHED_OFF = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


def read_generation_config(checkpoint: "Checkpoint", tokenizer: Tokenizer) -> dict[str, Any]:
    """generation_config.json, with an adapter's own laid over its base's, and the config's end tokens as a default."""
    if embedded := checkpoint.generation_config():
        return embedded
    settings = {"eos_token_id": getattr(checkpoint.config, "eos_token_id", None)}
    for folder in reversed(checkpoint.folders):
        given = read_json(folder / "generation_config.json")
        settings |= {name: value for name, value in given.items() if value is not None}
    settings["eos_token_id"] = _as_ids(settings["eos_token_id"], tokenizer)
    if checkpoint.is_wrapped:  # Gemma 3's end-of-turn token may be listed only in the outer config
        outer = getattr(checkpoint.whole_config, "eos_token_id", None)
        settings["eos_token_id"] = sorted(end_token_ids(settings["eos_token_id"], outer))
    return settings


def _as_ids(given: Any, tokenizer: Tokenizer) -> Any:
    """Turn end tokens that are given as text, or as ids in quotes, into ids. Anything else is left as it is."""
    if isinstance(given, list):
        return [_as_ids(each, tokenizer) for each in given]
    if not isinstance(given, str):
        return given
    token = int(given) if given.isdecimal() else tokenizer.token_to_id(given)
    return given if token is None else token


def sampling_defaults(config: dict[str, Any]) -> Options:
    """The model's default options. A value that cannot be used is left out, with a warning."""
    if config.get("top_p") == 0 and config["top_p"] is not False:  # transformers then keeps only the likeliest token
        config = config | {"top_p": 1.0, "top_k": 1}
    options = Options(temperature=DEFAULT_TEMPERATURE, draft_tokens=DEFAULT_DRAFT_TOKENS)
    usual = [(name, config.get(name), "generation_config.json") for name in SAMPLING_OPTIONS]
    own = [(name, value, "parameters") for name, value in config.get(NATIVE_OPTIONS, {}).items()]
    for name, value, place in usual + own:
        try:
            options = Options.parse({name: _as_meant(name, value)}).over(options)
        except Refusal as refusal:
            log.warning("Ignoring %r in the model's %s: %s", value, place, refusal)
    return Options(temperature=0).over(options) if config.get("do_sample") is False else options


def _as_meant(name: str, value: Any) -> Any:
    if name in SWITCHED_OFF and (value is False or (isinstance(value, int | float) and value <= 0)):
        return SWITCHED_OFF[name]
    if name == "top_k" and isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def end_token_ids(*sources: Any) -> frozenset[int]:
    """The ids in all sources, each of which is an id, a list of ids or None. A negative id also means none."""
    tokens = [token for source in sources for token in (source if isinstance(source, list) else [source])]
    for token in tokens:
        if token is not None and type(token) is not int:
            log.warning("Ignoring the model's eos_token_id %r: expected a token id", token)
    return frozenset(token for token in tokens if type(token) is int and token >= 0)
