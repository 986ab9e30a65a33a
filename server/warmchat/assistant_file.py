"""The TOML file of named assistants that `--assistants` gives."""

import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from warmchat.errors import StartupError
from warmchat.protocol.errors import Refusal
from warmchat.protocol.model import Model, fault, suggestion
from warmchat.protocol.options import HELD, Options

UNRESTRICTED = "*"  # as a token's claim
NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"
# A client could use these to change what the model is told, or to read the tool results in its prompt.
NEVER_FOR_CLIENTS = (
    *HELD,
    "prompt_logprobs",
    "prompt_logits",
    "bad_words",
    "word_bias",
    "repetition_penalty",
    "dry_multiplier",
)
NEVER_IN_OPTIONS = {"model": "give it as the key model", "assistant": "it is the table's name", "tools": "use mcp"}


def _client_option(name: str) -> str:
    if name not in Options.model_fields:
        raise fault("invalid", "", f"there is no option {name!r}{suggestion(name, Options.model_fields)}")
    if name in NEVER_FOR_CLIENTS:
        raise fault("invalid", "", f"with {name}, a client could change or read what it must not")
    return name


class McpServer(Model):
    url: str
    token_env: str | None = None

    @model_validator(mode="after")
    def _can_be_reached(self) -> Self:
        if not re.fullmatch(r"https?://[^\s/]+\S*", self.url):
            raise fault("invalid", "url", "expected an http:// or https:// address")
        if self.token_env is not None and not os.environ.get(self.token_env):
            raise fault("invalid", "token_env", f"the environment has no variable {self.token_env}")
        return self


def _as_table(server: Any) -> Any:
    return {"url": server} if isinstance(server, str) else server


class Assistant(Model):
    system: Annotated[str, Field(min_length=1, repr=False)]
    model: Annotated[str, Field(min_length=1, max_length=512)] | None = None
    options: Options = Field(default_factory=Options)
    client_options: list[Annotated[str, AfterValidator(_client_option)]] = Field(default_factory=list)
    mcp: dict[str, Annotated[McpServer, BeforeValidator(_as_table)]] = Field(default_factory=dict)
    confirm: list[str] = Field(default_factory=list)
    show_tool_results: bool = False
    tokens_per_day: Annotated[int, Field(gt=0)] | None = None
    max_steps: Annotated[int, Field(ge=1, le=100)] = 8  # rounds of tool calls in one turn
    tool_seconds: Annotated[float, Field(gt=0)] = 30.0
    result_characters: Annotated[int, Field(ge=100)] = 8000

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for name, advice in NEVER_IN_OPTIONS.items():
            if getattr(self.options, name) is not None:
                raise fault("invalid", f"options.{name}", f"it cannot be set here: {advice}")
        if self.options.scores_prompt:
            raise fault("invalid", "options", "scores of the prompt would show it to clients")
        if self.confirm and not self.mcp:
            raise fault("invalid", "confirm", "there are no tools to confirm, as mcp names no server")
        return self


def read_assistants(path: Path) -> dict[str, Assistant]:
    try:
        tables = tomllib.loads(path.expanduser().read_text("utf-8-sig"))
    except OSError as error:
        raise StartupError(f"--assistants: cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartupError(f"--assistants: {path} is not UTF-8, which TOML must be") from None
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f"--assistants: {path} is not valid TOML: {error}") from None
    if not tables:
        raise StartupError(f"--assistants: {path} has no assistant: begin one with a line such as [support]")
    return {name: _parse(name, table) for name, table in tables.items()}


def _parse(name: str, table: Any) -> Assistant:
    if not isinstance(table, dict):
        raise StartupError(
            f"--assistants: {name!r} must come after a line with its assistant's name, such as [support]"
        )
    if not re.fullmatch(NAME, name):
        raise StartupError(f"--assistants: {name!r}: a name is 1 to 64 characters of A-Z, a-z, 0-9, _, . and -")
    try:
        return Assistant.parse(table)
    except Refusal as refusal:
        raise StartupError(f"--assistants: {name}.{refusal}") from None
