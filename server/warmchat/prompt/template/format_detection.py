"""Finds a chat template's `ReplyFormat`: the one that parses a call as the template writes it."""

import json
from dataclasses import replace

from warmchat.output.formats.known import HERMES, KNOWN_FORMATS
from warmchat.output.formats.markup import ReplyFormat, Tags
from warmchat.output.parsers.reply import ReplyParser
from warmchat.prompt.template.samples import ANSWER, ARGUMENTS, PARAMETERS, QUESTION, TOOL_NAME, TOOLS
from warmchat.prompt.template.traits import TemplateTraits
from warmchat.protocol.tools import FunctionDefinition, Tool


def detect_format(source: str, traits: TemplateTraits) -> ReplyFormat | None:
    if not traits.sample_call:
        knows_tools = traits.takes_tools or "tool_calls" in source
        return next((each for each in KNOWN_FORMATS if knows_tools and _is_asked_for(each, source)), None)
    prompt = traits.render([QUESTION], tools=TOOLS)
    plain, text = (
        traits.render([QUESTION, reply], tools=TOOLS, add_generation_prompt=False)
        for reply in (ANSWER, traits.sample_call)
    )
    reply = text.removeprefix(prompt) if text.startswith(prompt) else text.rpartition(QUESTION["content"])[2]
    reply = reply.removesuffix(plain.rpartition(ANSWER["content"])[2])
    beside = {
        each: _text_beside_call(each, each.prompted + reply) for each in KNOWN_FORMATS if prompt.endswith(each.prompted)
    }
    fitting = {each: len(text) for each, text in beside.items() if text is not None}
    return min(fitting, key=lambda each: fitting[each], default=None)


def fallback_format(source: str) -> ReplyFormat:
    """The commonest markup for calls, with any other form of reasoning that the template mentions."""
    mentioned = (each.reasoning for each in KNOWN_FORMATS if each.reasoning[0].strip() in source)
    return replace(HERMES, reasoning=next(mentioned, HERMES.reasoning))


def _is_asked_for(format: ReplyFormat, source: str) -> bool:
    """For a template that writes no sample call. The server then does, which it can in JSON and Python."""
    is_writable = not isinstance(format.calls.arguments, Tags) and format.calls.arguments != "gemma"
    return is_writable and any(sign and sign in source for sign in (format.hint, format.calls.trigger))


def _text_beside_call(format: ReplyFormat, reply: str) -> str | None:
    """None unless the format finds the sample call."""
    tool = Tool(function=FunctionDefinition(name=TOOL_NAME, parameters=PARAMETERS))
    if (trigger := format.calls.trigger) and trigger not in reply:
        return None
    parser = ReplyParser(format, [tool], "anywhere", "content")
    text = parser.push(reply).text + parser.finish(is_complete=True).text
    expected = {"name": TOOL_NAME, "arguments": json.dumps(ARGUMENTS)}
    return text if [call["function"] for call in parser.calls] == [expected] else None
