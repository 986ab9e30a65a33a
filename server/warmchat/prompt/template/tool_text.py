"""Writes tools, calls and results into messages, for a chat template that cannot."""

import itertools
import json
from collections.abc import Iterable
from typing import Any

from warmchat.output.formats.markup import CallMarkup
from warmchat.prompt.template.messages import TemplateMessages

INSTRUCTIONS = """You can call these tools:
{tools}

To call a tool, write:
{example}
Once you have its result, answer in plain words."""
# Without this, a small model that was never trained on tools answers a result with another call.
NUDGE = "Now tell me the answer in plain words."


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _calls_text(markup: CallMarkup, calls: Iterable[tuple[str, str]]) -> str:
    """Each call is its name and its arguments, as they are to be written."""
    written = []
    for index, (name, arguments) in enumerate(calls):
        head = markup.head.replace("$index", str(index)).replace("$id", f"call{index:05}")
        written.append(f"{head.replace('$name', name)}{arguments}{markup.tail}")
    return f"{markup.before}{markup.between.join(written)}{markup.after}"


def with_calls_as_text(messages: TemplateMessages, markup: CallMarkup) -> TemplateMessages:
    def arguments_of(function: dict[str, Any]) -> str:
        if markup.arguments != "python":
            return _dump(function["arguments"])
        values = {
            key: _dump(each) if isinstance(each, str) else repr(each) for key, each in function["arguments"].items()
        }
        return ", ".join(f"{key}={value}" for key, value in values.items())

    def rewrite(message: dict[str, Any]) -> dict[str, Any]:
        functions = [call["function"] for call in message["tool_calls"]]
        calls = _calls_text(markup, ((function["name"], arguments_of(function)) for function in functions))
        kept = {name: value for name, value in message.items() if name != "tool_calls"}
        return kept | {"content": "\n".join(filter(None, [message["content"], calls]))}

    return [rewrite(message) if "tool_calls" in message else message for message in messages]


def with_tools_as_text(messages: TemplateMessages, tools: list[dict[str, Any]], markup: CallMarkup) -> TemplateMessages:
    arguments = "<a JSON object>" if markup.arguments in ("json", "object") else "<its arguments>"
    example = _calls_text(markup, [("<the tool's name>", arguments)]).replace(
        '"<the tool\'s name>"', "<the tool's name>"
    )
    text = INSTRUCTIONS.format(tools="\n".join(_dump(tool["function"]) for tool in tools), example=example)
    if messages and messages[0]["role"] == "system":
        return [{"role": "system", "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def with_results_as_text(messages: TemplateMessages, *, nudge: bool) -> TemplateMessages:
    written: TemplateMessages = []
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = [f"Result: {message['content']}" for message in run]
            if nudge:
                results.append(NUDGE)
            written.append({"role": "user", "content": "\n\n".join(results)})
        else:
            written += run
    return written
