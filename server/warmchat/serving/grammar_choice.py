"""Chooses and compiles the grammar that a request's schema and tools need."""

from collections.abc import Collection

from warmchat.constraints import tool_grammar
from warmchat.constraints.grammar import Grammar, Unenforceable
from warmchat.constraints.schemas import arguments_schema, loosened, obstacle
from warmchat.output.formats.known import HERMES
from warmchat.prompt.builder import Prompt
from warmchat.prompt.template.render import Template
from warmchat.prompt.template.thinking import is_switched_off
from warmchat.protocol.errors import Refusal, bad_option
from warmchat.protocol.options import Options
from warmchat.protocol.tools import Tool
from warmchat.serving.model import LoadedModel


def with_loose_schemas(options: Options, loose: Collection[str]) -> Options:
    """The options to enforce. Those named in `loose` lose what no grammar can enforce, except for strict tools."""

    def loose_tool(tool: Tool) -> Tool:
        if tool.function.strict or not tool.function.parameters or tool.function.name not in callable_names:
            return tool
        return Tool(function=tool.function.model_copy(update={"parameters": loosened(arguments_schema(tool))}))

    callable_names = {tool.function.name for tool in tool_grammar.callable_tools(options)}
    if "json_schema" in loose and options.json_schema is not None:
        options = options.model_copy(update={"json_schema": loosened(options.json_schema)})
    if "tools" in loose and options.must_call:
        options = options.model_copy(update={"tools": list(map(loose_tool, options.tools or ()))})
    return options


def choose_grammar(model: LoadedModel, prompt: Prompt, options: Options) -> Grammar | None:
    """None if the reply is unconstrained. Raises `Refusal` if the options cannot be enforced."""
    template, option = model.prompts.template, "tools" if options.json_schema is None else "json_schema"
    if options.json_schema is not None and options.may_call and not template.asks_for_format(options):
        raise bad_option("unsupported", option, "with this model, it can be combined only with strict tools")
    _check_schemas(options)

    if tool_grammar.is_fully_structured(options):
        lark, opening = _structured_reply(model, prompt, options), prompt.opening
    elif _constrains_calls(template, options):
        lark, opening = tool_grammar.text_and_calls(template.format, options), ""
    else:
        return None
    if opening and options.must_call:
        raise bad_option("unsupported", "tool_choice", "a reply that must be a call cannot begin with given text")

    try:
        grammar = model.grammars.compile(lark, opening and template.format.content[0] + opening)
    except Unenforceable as error:
        raise bad_option("unsupported", option, f"the schema cannot be enforced: {error}") from None
    except ValueError:
        text = "messages: the reply's opening does not begin JSON of this schema, on one line"
        raise Refusal("invalid", text, field="messages") from None
    if not (options.may_call or opening or template.format.content[0] or _can_reason(template, prompt, options)):
        grammar.schema = options.json_schema
    return grammar


def _check_schemas(options: Options) -> None:
    if options.json_schema is not None and (reason := obstacle(options.json_schema)):
        raise bad_option("unsupported", "json_schema", f"the schema cannot be enforced: {reason}")
    for tool in tool_grammar.callable_tools(options) if options.may_call else ():
        if (options.must_call or tool.function.strict) and (reason := obstacle(arguments_schema(tool))):
            raise bad_option("unsupported", "tools", f"the schema of {tool.function.name} cannot be enforced: {reason}")


def _constrains_calls(template: Template, options: Options) -> bool:
    """Whether a free-text reply needs a grammar, to keep its tool calls valid or to forbid them."""
    if not options.tools or not template.asks_for_format(options):
        return False
    return tool_grammar.is_strict(options) or not options.may_call


def _can_reason(template: Template, prompt: Prompt, options: Options) -> bool:
    is_past_thinking = prompt.opening or prompt.is_raw or is_switched_off(options)
    return prompt.ends_in_reasoning or (template.has_reasoning and not is_past_thinking)


def _structured_reply(model: LoadedModel, prompt: Prompt, options: Options) -> str:
    template, parallel = model.prompts.template, options.parallel_tool_calls
    if parallel is None:
        # A model that was not trained on tools keeps making calls for as long as the grammar allows.
        parallel = not (options.tools and template.needs_tool_instructions(options))
    format = HERMES if prompt.is_raw else template.format
    return tool_grammar.structured_reply(
        format,
        options,
        thinking=prompt.ends_in_reasoning,
        may_think=_can_reason(template, prompt, options),
        parallel=parallel,
        any_layout=model.follows_schemas_itself,
    )
