"""A turn's options."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from warmchat.protocol.model import Model

StopString = Annotated[str, Field(min_length=1, max_length=256)]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Stops = Annotated[
    list[StopString], Field(max_length=16), BeforeValidator(_listed, json_schema_input_type=str | list[str])
]


class Options(Model):
    max_tokens: Annotated[int, Field(ge=1, lt=2**63)] | None = None
    stop: Stops | None = None
    overflow: Literal["trim", "error"] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_k: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    draft_tokens: Annotated[int, Field(ge=0, le=31)] | None = None

    unsupported = frozenset(
        {
            *("min_tokens", "stop_token_ids", "repetition_penalty", "presence_penalty", "frequency_penalty"),
            *("bad_words", "logit_bias", "word_bias", "soft_prompt", "beams", "length_penalty"),
            *("prompt_logprobs", "logits", "prompt_logits", "tools", "tool_choice", "json_schema", "template_args"),
        }
    )

    def over(self, defaults: "Options") -> "Options":
        return defaults.model_copy(update=self.given())
