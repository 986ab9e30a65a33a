"""Made-up conversations, whose rendering shows what a chat template can do."""

from typing import Any, Protocol

from warmchat.prompt.template.messages import TemplateMessages

TOOL_NAME, ARGUMENTS = "get_forecast", {"city": "Tromso"}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": TOOL_NAME, "description": "Weather", "parameters": PARAMETERS}}]

QUESTION = {"role": "user", "content": "QUESTION"}
ANSWER = {"role": "assistant", "content": "ANSWER"}


class Render(Protocol):
    def __call__(self, messages: TemplateMessages, **arguments: Any) -> str:
        """The template's output for exactly these messages, or "" if it refuses them."""


def calling(*arguments: Any, call_id: str = "call0000") -> dict[str, Any]:
    """An assistant's message with a call for each of `arguments`."""
    calls = [
        {"id": f"{call_id}{index}", "type": "function", "function": {"name": TOOL_NAME, "arguments": each}}
        for index, each in enumerate(arguments)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def tool_loop(reply: dict[str, Any]) -> TemplateMessages:
    """A question, `reply`, and a result for each of its calls."""
    results = [
        {"role": "tool", "content": "RESULT", "tool_call_id": call["id"], "name": TOOL_NAME}
        for call in reply["tool_calls"]
    ]
    return [QUESTION, reply, *results]
