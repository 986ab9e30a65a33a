"""Writes the grammar, in llguidance's Lark, that a turn's schema and tools call for."""

from warmchat.constraints.argument_grammar import arguments_expression
from warmchat.constraints.lark import (
    ANY_LAYOUT,
    ANYTHING,
    LAYOUT,
    Rules,
    json_expression,
    literal,
    markup_expression,
    without,
)
from warmchat.constraints.schemas import ANY_OBJECT, arguments_schema
from warmchat.output.formats.markup import CallMarkup, ReplyFormat, Tags
from warmchat.protocol.options import Options
from warmchat.protocol.tools import Tool

MAX_CALLS = 16


def is_strict(options: Options) -> bool:
    """Whether optional tool calls must follow a grammar too."""
    return bool(options.allowed_tools) or any(tool.function.strict for tool in options.tools or ())


def is_fully_structured(options: Options) -> bool:
    """Whether the reply is only JSON or tool calls, with no free text."""
    return options.must_call or options.json_schema is not None


def callable_tools(options: Options) -> list[Tool]:
    chosen = options.tool_choice["function"]["name"] if isinstance(options.tool_choice, dict) else None
    tools = [tool for tool in options.tools or () if chosen in (None, tool.function.name)]
    return [tool for tool in tools if not options.allowed_tools or tool.function.name in options.allowed_tools]


def structured_reply(
    format: ReplyFormat, options: Options, *, thinking: bool, may_think: bool, parallel: bool, any_layout: bool = False
) -> str:
    """The grammar for a reply that is only JSON or tool calls, after any reasoning.

    With `any_layout`, an answer in JSON may have whitespace between all its parts.
    """
    rules, bodies = Rules(), []
    (reasoning_open, reasoning_close), (content_open, content_close) = format.reasoning, format.content
    if options.may_call:
        no_content = (
            f"{literal(content_open + content_close)}? " if content_close and not format.after_reasoning else ""
        )
        is_parallel = parallel and not isinstance(options.tool_choice, dict)
        bodies.append(no_content + _calls(rules, format.calls, options, parallel=is_parallel))
    if options.json_schema is not None:
        answer = rules.add(json_expression(options.json_schema, ANY_LAYOUT if any_layout else LAYOUT))
        bodies.append(f"{literal(content_open)} {answer} {literal(content_close)}")
    thought = rules.add(f"{ANYTHING} {literal(reasoning_close)}", is_lazy=True)
    thought += f" {literal(format.after_reasoning)}" if content_open else ' "\\n"{0,2}'
    space = "" if content_open else '" "'
    if thinking:
        start = thought
    elif may_think:
        start = f"({' | '.join(filter(None, [space, f'{literal(reasoning_open)} {thought}']))})?"
    else:
        start = f"{space}?" if space else ""
    return rules.grammar(f"{start} ({' | '.join(bodies)})")


def text_and_calls(format: ReplyFormat, options: Options) -> str:
    """The grammar for free text in which the format's trigger begins valid calls.

    With `tool_choice: none`, the trigger is forbidden.
    """
    rules, markup = Rules(), format.calls
    if not markup.trigger:  # a bare call is the whole reply
        text = rules.add_terminal(f'{ANYTHING} & ~/(?s:\\s*\\{{\\s*"(name|type)".*)/')
        return rules.grammar(f"{text} | {_calls(rules, markup, options)}" if options.may_call else text)
    text = rules.add_terminal(without(markup.trigger))
    # The markup that opens the content may begin with the trigger too.
    content = format.content[0] if format.content[0].startswith(markup.trigger) else ""
    if not options.may_call:
        return rules.grammar(f"{literal(content)}? {text}" if content else text)
    lead = rules.add(f"{ANYTHING} {literal(markup.trigger)}", is_lazy=True)
    # Unless markup closes a run of calls, each has a trigger of its own.
    calls = _calls(rules, markup, options, parallel=bool(markup.after), from_trigger=True)
    if content:
        calls = f"({calls} | {literal(content.removeprefix(markup.trigger))})"
    return rules.grammar(f"{text} | {lead} {calls}" if markup.is_single else f"({lead} {calls})* {text}")


def _calls(
    rules: Rules, markup: CallMarkup, options: Options, *, parallel: bool = False, from_trigger: bool = False
) -> str:
    tools, has_loose_newlines = callable_tools(options), isinstance(markup.arguments, Tags)
    arguments = []
    for tool in tools:
        schema = arguments_schema(tool) if options.must_call or tool.function.strict else ANY_OBJECT
        arguments.append(rules.add(arguments_expression(rules, markup.arguments, schema)))

    def expression(text: str) -> str:
        return markup_expression(text, has_loose_newlines=has_loose_newlines)

    def call(head: str) -> str:
        heads = [expression(head.replace("$name", tool.function.name)) for tool in tools]
        choices = " | ".join(f"{each} {own}" for each, own in zip(heads, arguments, strict=True))
        return rules.add(f"({choices}) {expression(markup.tail)}")

    first = markup.before + markup.head
    calls = call(first.partition(markup.trigger)[2] if from_trigger else first)
    if parallel and not markup.is_single:
        calls += f" {call(markup.between + markup.head)}{{0,{MAX_CALLS - 1}}}"
    return f"{calls} {expression(markup.after)}"
