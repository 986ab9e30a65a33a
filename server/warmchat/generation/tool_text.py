"""Writes tools, calls and results into messages, for a chat template that cannot."""

import json
from typing import Any

from warmchat.generation.markup import CALL, END_CALL, call_parts
from warmchat.generation.turns import Turns

INSTRUCTIONS = """You can call these tools:
<tools>
{tools}
</tools>

To call a tool, write:
{example}
Its result comes back in <tool_response> tags. Answer from that result in plain words."""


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


def with_tools_as_text(turns: Turns, tools: list[dict[str, Any]]) -> Turns:
    example = f'{CALL}\n{{"name": <the tool\'s name>, "arguments": <a JSON object>}}\n{END_CALL}'
    text = INSTRUCTIONS.format(tools="\n".join(_dump(tool["function"]) for tool in tools), example=example)
    has_system = bool(turns) and turns[0]["role"] == "system"
    written = [{"role": "system", "content": f"{turns[0]['content']}\n\n{text}" if has_system else text}]
    last_role = ""
    for turn in with_calls_as_text(turns[has_system:]):
        result = f"<tool_response>\n{turn['content']}\n</tool_response>"
        if turn["role"] == "tool" == last_role:
            written[-1]["content"] += f"\n{result}"
        else:
            written.append({"role": "user", "content": result} if turn["role"] == "tool" else turn)
        last_role = turn["role"]
    return written
