"""Writes tools, calls and results into messages, for a chat template that cannot."""

import itertools
import json
from typing import Any

from warmchat.output.parsers.markup import CALL, END_CALL, call_parts
from warmchat.prompt.template_messages import TemplateMessages

INSTRUCTIONS = """You can call these tools:
{tools}

To call a tool, write:
{example}
Once you have its result, answer in plain words."""
# Without this, a small model that was never trained on tools answers a result with another call.
NUDGE = "Now tell me the answer in plain words."


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _call_text(function: dict[str, Any]) -> str:
    before, after = call_parts(function["name"])
    return f"{CALL}{before}{_dump(function['arguments'])}{after}"


def with_calls_as_text(messages: TemplateMessages) -> TemplateMessages:
    def rewrite(message: dict[str, Any]) -> dict[str, Any]:
        lines = [message["content"], *(_call_text(call["function"]) for call in message["tool_calls"])]
        kept = {name: value for name, value in message.items() if name != "tool_calls"}
        return kept | {"content": "\n".join(filter(None, lines))}

    return [rewrite(message) if "tool_calls" in message else message for message in messages]


def with_tools_as_text(messages: TemplateMessages, tools: list[dict[str, Any]], *, nudge: bool) -> TemplateMessages:
    example = f'{CALL}\n{{"name": <the tool\'s name>, "arguments": <a JSON object>}}\n{END_CALL}'
    text = INSTRUCTIONS.format(tools="\n".join(_dump(tool["function"]) for tool in tools), example=example)
    has_system = bool(messages) and messages[0]["role"] == "system"
    written = [{"role": "system", "content": f"{messages[0]['content']}\n\n{text}" if has_system else text}]
    rest = with_calls_as_text(messages[1:] if has_system else messages)
    for is_result, run in itertools.groupby(rest, lambda message: message["role"] == "tool"):
        if is_result:
            results = [f"Result: {message['content']}" for message in run]
            if nudge:
                results.append(NUDGE)
            written.append({"role": "user", "content": "\n\n".join(results)})
        else:
            written += run
    return written
