"""Finds what a chat template would refuse or silently drop, by trying it, and rewrites messages to avoid that."""

import json
from functools import cached_property
from operator import itemgetter
from typing import Any

from warmchat.output.parsers.interface import ID_LENGTH, call_id
from warmchat.prompt.template.messages import REASONING_FIELDS, TemplateMessages, joined_text
from warmchat.prompt.template.samples import ANSWER, ARGUMENTS, QUESTION, TOOL_NAME, TOOLS, Render, calling, tool_loop

AS_CONTENT_PART = "content"  # as Mistral's templates take reasoning


class TemplateTraits:
    """Each rewrite is local to a few messages, so a conversation that grows keeps its earlier prompt."""

    def __init__(self, render: Render) -> None:
        self._render = render

    def render(self, messages: TemplateMessages, **arguments: Any) -> str:
        """`Render`, for samples that need no adapting but for a field that every reply must have."""
        return self._render(self._with_required_fields(messages), **arguments)

    @cached_property
    def takes_tools(self) -> bool:
        return TOOL_NAME in self._render([QUESTION], tools=TOOLS)

    @cached_property
    def sample_call(self) -> dict[str, Any] | None:
        """A message with a call that the template writes, if it writes any."""
        forms = (calling(ARGUMENTS), calling(json.dumps(ARGUMENTS)))
        return next((reply for reply in forms if ARGUMENTS["city"] in self._render_loop(reply)), None)

    def adapt(self, messages: TemplateMessages) -> TemplateMessages:
        if "system" in map(itemgetter("role"), messages[1:]) and not self._keeps_later_system:
            messages = _without_later_system(messages)
        if [message["role"] for message in messages[:2]] == ["system", "user"] and self._loses_system_in_tool_loop:
            system, question, *rest = messages
            messages = [question | {"content": joined_text(system["content"], question["content"])}, *rest]
        if all(len(message) == 2 for message in messages):  # each has only its role and its content
            return self._with_required_fields(messages)
        if any(len(message.get("tool_calls", ())) > 1 for message in messages) and not self._writes_many_calls:
            messages = _with_one_call_each(messages)
        if any(each["content"] and "tool_calls" in each for each in messages) and not self._writes_calls_beside_text:
            messages = _with_text_before_calls(messages)
        return self._with_required_fields([self._with_reasoning(self._with_calls(message)) for message in messages])

    def _with_required_fields(self, messages: TemplateMessages) -> TemplateMessages:
        if not (any(each["role"] == "assistant" for each in messages) and self._needs_reasoning):
            return messages
        return [{REASONING_FIELDS[0]: ""} | each if each["role"] == "assistant" else each for each in messages]

    @cached_property
    def _needs_reasoning(self) -> bool:
        reasoned = ANSWER | {REASONING_FIELDS[0]: ""}
        return not self._render([QUESTION, ANSWER, QUESTION]) and bool(self._render([QUESTION, reasoned, QUESTION]))

    def _with_calls(self, message: dict[str, Any]) -> dict[str, Any]:
        if "tool_call_id" in message:
            return message | {"tool_call_id": self._id(message["tool_call_id"])}
        if "tool_calls" not in message:
            return message
        calls = []
        for call in message["tool_calls"]:
            arguments = call["function"]["arguments"]
            if self._takes_arguments_as_text:
                arguments = json.dumps(arguments, ensure_ascii=False)
            calls.append(call | {"id": self._id(call["id"]), "function": call["function"] | {"arguments": arguments}})
        return message | {"tool_calls": calls}

    def _id(self, given: str) -> str:
        return given if len(given) == ID_LENGTH or self._takes_any_id else call_id(given)

    def _with_reasoning(self, message: dict[str, Any]) -> dict[str, Any]:
        if "reasoning_content" not in message:
            return message
        message = dict(message)
        reasoning = message.pop("reasoning_content")
        if "tool_calls" in message and not self._takes_reasoning_beside_text:
            reasoning, message["content"] = joined_text(reasoning, message["content"]), ""
        return _holding_reasoning(message, self._reasoning_field, reasoning)

    @cached_property
    def _keeps_later_system(self) -> bool:
        first, later = ({"role": "system", "content": text} for text in ("FIRST", "LATER"))
        text = self.render([first, QUESTION, ANSWER, later, QUESTION])
        return 0 <= text.find("FIRST") < text.find("ANSWER") < text.find("LATER")

    @cached_property
    def _loses_system_in_tool_loop(self) -> bool:
        """Mistral Nemo's writes the system prompt into the last message, and only if that is a user's."""
        if not self.sample_call:
            return False
        text = self.render([{"role": "system", "content": "FIRST"}, *tool_loop(self.sample_call)], tools=TOOLS)
        return bool(text) and "FIRST" not in text

    @cached_property
    def _writes_many_calls(self) -> bool:
        if not self.sample_call:
            return True  # they are written as text
        arguments = self.sample_call["tool_calls"][0]["function"]["arguments"]
        return self._render_loop(calling(arguments, arguments)).count(ARGUMENTS["city"]) > 1

    @cached_property
    def _writes_calls_beside_text(self) -> bool:
        return not self.sample_call or ARGUMENTS["city"] in self._render_loop(self.sample_call | {"content": "TEXT"})

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        return bool(self.sample_call and self.sample_call != calling(ARGUMENTS))

    @cached_property
    def _takes_any_id(self) -> bool:
        return self.sample_call != calling(ARGUMENTS) or bool(self._render_loop(calling(ARGUMENTS, call_id="a")))

    @cached_property
    def _reasoning_field(self) -> str:
        fields = (*REASONING_FIELDS, AS_CONTENT_PART) if self.sample_call else ()
        return next((field for field in fields if self._shows_reasoning(field, "")), REASONING_FIELDS[0])

    @cached_property
    def _takes_reasoning_beside_text(self) -> bool:
        field = self._reasoning_field
        return self._shows_reasoning(field, "TEXT") or not self._shows_reasoning(field, "")

    def _shows_reasoning(self, field: str, content: str) -> bool:
        if not self.sample_call:
            return False
        text = self._render_loop(_holding_reasoning(self.sample_call | {"content": content}, field, "THOUGHT"))
        return "THOUGHT" in text and "THOUGHT'" not in text and 'THOUGHT"' not in text  # as in a list that is printed

    def _render_loop(self, reply: dict[str, Any]) -> str:
        return self.render(tool_loop(reply), tools=TOOLS)


def _holding_reasoning(message: dict[str, Any], field: str, reasoning: str) -> dict[str, Any]:
    if field != AS_CONTENT_PART:
        return message | {field: reasoning}
    parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message["content"]}]
    return message | {"content": parts}


def _without_later_system(messages: TemplateMessages) -> TemplateMessages:
    """Each joins the message before it or the user's after it. A new user message would end a tool loop's reasoning."""
    kept, is_open = messages[:1], False
    for message in messages[1:]:
        is_system = message["role"] == "system"
        joins_last = kept[-1]["role"] != "assistant" if is_system else is_open and message["role"] == "user"
        if joins_last:
            kept[-1] = kept[-1] | {"content": joined_text(kept[-1]["content"], message["content"])}
        else:
            kept.append(message | {"role": "user"} if is_system else message)
        is_open = is_system and kept[-1]["role"] == "user"
    return kept


def _with_text_before_calls(messages: TemplateMessages) -> TemplateMessages:
    """A reply with text and calls becomes a reply for each."""
    split: TemplateMessages = []
    for message in messages:
        if message["content"] and "tool_calls" in message:
            split += [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
        else:
            split.append(message)
    return split


def _with_one_call_each(messages: TemplateMessages) -> TemplateMessages:
    """A reply with several calls becomes a reply for each, followed by its result."""
    exchanges: list[TemplateMessages] = []  # a message, and the results that follow it
    for message in messages:
        if message["role"] == "tool" and exchanges:
            exchanges[-1].append(message)
        else:
            exchanges.append([message])
    split: TemplateMessages = []
    for message, *results in exchanges:
        if "tool_calls" not in message:
            split.append(message)
        for index, call in enumerate(message.get("tool_calls", ())):
            split.append(({"role": "assistant", "content": ""} if index else message) | {"tool_calls": [call]})
            split += [result for result in results if result.get("tool_call_id") == call["id"]]
            results = [result for result in results if result.get("tool_call_id") != call["id"]]
        split += results
    return split
