"""Writes tools, calls and results into messages, for a chat template that cannot."""

import itertools
import json
from typing import Any

from warmchat.output.parsers.markup import CALL, END_CALL, call_parts
from warmchat.prompt.template_messages import Turns

INSTRUCTIONS = """You can call these tools:
{tools}

To call a tool, write:
{example}
Once you have its result, answer in plain words."""
# Without this, a small model that was never trained on tools answers a result with another call.
NUDGE = "Now tell me the answer in plain words."


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _written(function: dict[str, Any]) -> str:
    before, after = call_parts(function["name"])
    return f"{CALL}{before}{_dump(function['arguments'])}{after}"


def with_calls_as_text(turns: Turns) -> Turns:
    def rewrite(turn: dict[str, Any]) -> dict[str, Any]:
        lines = [turn["content"], *(_written(call["function"]) for call in turn["tool_calls"])]
        kept = {name: value for name, value in turn.items() if name != "tool_calls"}
        return kept | {"content": "\n".join(filter(None, lines))}

    return [rewrite(turn) if "tool_calls" in turn else turn for turn in turns]


def with_tools_as_text(turns: Turns, tools: list[dict[str, Any]], *, nudge: bool) -> Turns:
    example = f'{CALL}\n{{"name": <the tool\'s name>, "arguments": <a JSON object>}}\n{END_CALL}'
    text = INSTRUCTIONS.format(tools="\n".join(_dump(tool["function"]) for tool in tools), example=example)
    has_system = bool(turns) and turns[0]["role"] == "system"
    written = [{"role": "system", "content": f"{turns[0]['content']}\n\n{text}" if has_system else text}]
    for is_result, run in itertools.groupby(
        with_calls_as_text(turns[has_system:]), lambda turn: turn["role"] == "tool"
    ):
        if is_result:
            results = [f"Result: {turn['content']}" for turn in run]
            written.append({"role": "user", "content": "\n\n".join(results + [NUDGE] * nudge)})
        else:
            written += run
    return written
