"""Fills in a turn's options, and refuses those that cannot work together."""

from collections.abc import Iterator
from typing import Any

from warmchat.protocol.errors import bad_option
from warmchat.protocol.model import suggestion
from warmchat.protocol.options import Options

SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "xtc_probability")
STOP_OPTIONS = ("stop", "stop_token_ids", "min_tokens")
# Pairs of options that cannot be combined. A default yields to a given option; of two defaults, the second yields.
CONFLICTS = (
    *(("beams", name, "beam search does not sample") for name in SAMPLING_OPTIONS),
    ("beams", "reasoning_tokens", "each beam reasons in its own way"),
    ("beams", "draft_tokens", "beam search does not speculate"),
    ("beams", "logits", "every beam's logits would have to be kept; ask for logprobs"),
    *(("json_schema", name, "the schema decides where the reply ends") for name in STOP_OPTIONS),
    *(("tool_choice", name, "the tool's schema decides where the reply ends") for name in STOP_OPTIONS),
    ("tool_choice", "json_schema", "a reply that must be a tool call has no content"),
)


def is_on(options: Options, name: str) -> bool:
    value = getattr(options, name)
    if name == "tool_choice":
        return options.must_call
    if name in ("beams", "top_p", "length_penalty"):
        return value not in (None, 1)
    if name == "penalty_last_n":
        return value not in (None, -1)
    return (
        value is not None if name in ("json_schema", "reasoning_tokens", "logprobs", "prompt_logprobs") else bool(value)
    )


def _overridden_defaults(given: Options, merged: Options) -> Iterator[str]:
    """The defaults to drop because they conflict with another option. Two given options that conflict are refused."""
    dropped: set[str] = set()
    for first, second, reason in CONFLICTS:
        if is_on(merged, first) and is_on(merged, second) and not dropped & {first, second}:
            if is_on(given, first) and is_on(given, second):
                raise bad_option("unsupported", second, f"it cannot be combined with {first}: {reason}")
            name = first if is_on(given, second) else second
            dropped.add(name)
            yield name


def _check_tool_choice(options: Options) -> None:
    names = [tool.function.name for tool in options.tools or ()]
    if options.must_call and not names:
        raise bad_option("invalid", "tool_choice", "there are no tools to call")
    for name in options.allowed_tools or ():
        if name not in names:
            raise bad_option("invalid", "allowed_tools", f"there is no tool {name[:64]!r}{suggestion(name, names)}")
    names = options.allowed_tools or names
    if isinstance(options.tool_choice, dict) and (name := options.tool_choice["function"]["name"]) not in names:
        raise bad_option("invalid", "tool_choice", f"there is no such tool{suggestion(name, names)}")


def resolve(given: Options, inherited: dict[str, Any], defaults: Options) -> Options:
    """Merge the request's options over those `inherited` from earlier messages, and those over the defaults."""
    if inherited:
        defaults = Options.parse(inherited).over(defaults)
    merged = given.over(defaults)
    merged = merged.model_copy(update=dict.fromkeys(_overridden_defaults(given, merged)))
    if is_on(given, "length_penalty") and not is_on(merged, "beams"):
        raise bad_option("unsupported", "length_penalty", "it ranks beams, so it needs beams of 2 or more")
    if merged.max_tokens and (merged.min_tokens or 0) > merged.max_tokens:
        if given.min_tokens:
            raise bad_option("invalid", "min_tokens", f"it is more than max_tokens, which is {merged.max_tokens}")
        merged = merged.model_copy(update={"min_tokens": merged.max_tokens})
    _check_tool_choice(merged)
    return merged


def check_token_ids(options: Options, token_count: int) -> None:
    for name in ("stop_token_ids", "logit_bias"):
        highest = max(map(int, getattr(options, name) or [0]))
        if highest >= token_count:
            raise bad_option("invalid", name, f"there is no token {highest}: ids end at {token_count - 1}")
