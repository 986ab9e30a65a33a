"""A turn's options."""

import json
from typing import Annotated, Any, Literal

import msgpack
from pydantic import AfterValidator, BeforeValidator, Field

from warmchat.protocol.model import LONGEST_ECHO, Model, fault
from warmchat.protocol.soft_table import SoftPrompt
from warmchat.protocol.tools import Tool, ToolChoice

# The persistent options. They are stored on a message, and apply to every later turn on its branch.
PROMPT_OPTIONS = ("tools", "template_args", "soft_prompt")
HELD = ("model", "assistant", *PROMPT_OPTIONS)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _at_most(count: int) -> BeforeValidator:
    """pydantic checks an object's size only after it has validated every entry."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and len(value) > count:
            raise fault("invalid", "", f"Dictionary should have at most {count} items, not {len(value)}")
        return value

    return BeforeValidator(check)


def _token_ids(biases: dict[str, float]) -> dict[str, float]:
    for key in biases:
        if not (key.isascii() and key.isdigit() and len(key) < 10):
            raise fault("invalid", key, "expected a token id as the key; word_bias takes words")
    return biases


def _not_blank(word: str) -> str:
    if not word.strip(" "):
        raise fault("invalid", "", "expected more than spaces")
    return word


def _only_json(value: Any) -> Any:
    """The value may be stored and later sent to any client, so both JSON and MessagePack must be able to encode it."""
    try:
        json.dumps(value, allow_nan=False)
        msgpack.packb(value)
    except (TypeError, ValueError, OverflowError):
        raise fault("invalid", "", "expected no bytes, NaN, infinity or integer beyond 64 bits") from None
    return value


def _distinct(tools: list[Tool]) -> list[Tool]:
    names: set[str] = set()
    for index, tool in enumerate(tools):
        if tool.function.name in names:
            text = f"two tools are named {tool.function.name[:LONGEST_ECHO]!r}"
            raise fault("invalid", f"{index}.function.name", text)
        names.add(tool.function.name)
        _only_json(tool.function.parameters)
    return tools


StopString = Annotated[str, Field(min_length=1, max_length=256)]
Stops = Annotated[
    list[StopString], Field(max_length=256), BeforeValidator(_listed, json_schema_input_type=str | list[str])
]
Word = Annotated[str, Field(min_length=1, max_length=100), AfterValidator(_not_blank)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Window = Annotated[int, Field(ge=-1, lt=2**63)]  # a number of recent tokens; -1 is all
Breaker = Annotated[str, Field(min_length=1, max_length=40)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
JsonObject = Annotated[dict[str, Any], AfterValidator(_only_json)]


class Options(Model):
    model: Annotated[str, Field(max_length=512)] | None = None
    assistant: Annotated[str, Field(max_length=64)] | None = None
    max_tokens: Annotated[int, Field(ge=1, lt=2**63)] | None = None
    min_tokens: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    reasoning_tokens: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    stop: Stops | None = None
    stop_token_ids: Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(max_length=64)] | None = None
    overflow: Literal["trim", "compact", "error"] | None = None

    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_k: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    temperature_last: bool | None = None
    xtc_probability: Annotated[float, Field(ge=0, le=1)] | None = None
    xtc_threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None

    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    penalty_last_n: Window | None = None
    dry_multiplier: Annotated[float, Field(ge=0, le=100)] | None = None
    dry_base: Annotated[float, Field(ge=1, le=100)] | None = None
    dry_allowed_length: Annotated[int, Field(ge=0, le=100)] | None = None
    dry_penalty_last_n: Window | None = None
    dry_sequence_breakers: Annotated[list[Breaker], Field(max_length=64)] | None = None
    bad_words: Annotated[list[Word], Field(max_length=1024)] | None = None
    logit_bias: (
        Annotated[dict[str, Bias], Field(max_length=4096), _at_most(4096), AfterValidator(_token_ids)] | None
    ) = None
    word_bias: Annotated[dict[Word, Bias], Field(max_length=1024), _at_most(1024)] | None = None
    soft_prompt: SoftPrompt = None

    beams: Annotated[int, Field(ge=1, le=16)] | None = None
    length_penalty: Annotated[float, Field(ge=-10, le=10)] | None = None
    draft_tokens: Annotated[int, Field(ge=0, le=31)] | None = None

    logprobs: Alternatives | None = None
    prompt_logprobs: Alternatives | None = None
    logits: bool | None = None
    prompt_logits: bool | None = None

    tools: Annotated[list[Tool], Field(max_length=256, fail_fast=True), AfterValidator(_distinct)] | None = None
    tool_choice: ToolChoice = None
    allowed_tools: Annotated[list[str], Field(min_length=1, max_length=256)] | None = None
    parallel_tool_calls: bool | None = None
    json_schema: JsonObject | None = None
    template_args: JsonObject | None = None

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_logprobs is not None or bool(self.prompt_logits)

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")

    @property
    def may_call(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    def over(self, defaults: "Options") -> "Options":
        return defaults.model_copy(update={name: value for name, value in self if value is not None})

    def held(self) -> dict[str, Any]:
        return self.model_dump(include=set(HELD), exclude_none=True)
