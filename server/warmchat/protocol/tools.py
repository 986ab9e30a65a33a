"""Tools and their calls, in the format of OpenAI's Chat Completions."""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from warmchat.protocol.model import Model, fault

MODES = ("auto", "none", "required")


class FunctionDefinition(Model):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Model):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class FunctionName(Model):
    name: str


class NamedTool(Model):
    type: Literal["function"] = "function"
    function: FunctionName


def _checked_choice(choice: Any) -> Any:
    function = choice.get("function") if isinstance(choice, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    named = {"type": "function", "function": {"name": name}}
    if isinstance(name, str) and {"type": "function"} | choice == named:
        return named
    if choice not in MODES:
        raise fault("invalid", "", 'expected auto, none, required or {"type": "function", "function": {"name": ...}}')
    return choice


ToolChoice = Annotated[
    Any, PlainValidator(_checked_choice, json_schema_input_type=Literal["auto", "none", "required"] | NamedTool | None)
]


class FunctionCall(Model):
    name: str
    arguments: str


class ToolCall(Model):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall
