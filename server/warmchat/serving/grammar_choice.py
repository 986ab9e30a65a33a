"""Chooses and compiles the grammar that a request's schema and tools need."""

from warmchat.constraints import tool_grammar
from warmchat.constraints.grammar import Grammar, GrammarCompiler, Unenforceable
from warmchat.output.parsers.markup import THINK
from warmchat.prompt.builder import Prompt
from warmchat.prompt.template import Template
from warmchat.protocol.errors import Refusal, bad_option
from warmchat.protocol.options import Options


def choose_grammar(compiler: GrammarCompiler, template: Template, prompt: Prompt, options: Options) -> Grammar | None:
    """None if the reply is unconstrained. Raises `Refusal` if the options cannot be enforced."""
    option = "tools" if options.json_schema is None else "json_schema"
    if options.json_schema is not None and options.may_call and not template.uses_call_tags(options):
        raise bad_option("unsupported", option, "with this model, it can be combined only with strict tools")
    if tool_grammar.has_inexact_number(options):
        raise bad_option("unsupported", option, "the schema cannot be enforced: it has an integer beyond 2^53")

    if tool_grammar.is_fully_structured(options):
        lark, opening = _structured_reply(template, prompt, options), prompt.opening
    elif _constrains_calls(template, options):
        lark, opening = tool_grammar.text_and_calls(options), ""
    else:
        return None
    if opening and options.must_call:
        raise bad_option("unsupported", "tool_choice", "a reply that must be a call cannot begin with given text")

    try:
        return compiler.compile(lark, opening)
    except Unenforceable as error:
        raise bad_option("unsupported", option, f"the schema cannot be enforced: {error}") from None
    except ValueError:
        text = "messages: the reply's opening does not begin JSON of this schema, on one line"
        raise Refusal("invalid", text, field="messages") from None


def _constrains_calls(template: Template, options: Options) -> bool:
    """Whether a free-text reply needs a grammar, to keep its tool calls valid or to forbid them."""
    if not options.tools or not template.uses_call_tags(options):
        return False
    return tool_grammar.is_strict(options) or not options.may_call


def _structured_reply(template: Template, prompt: Prompt, options: Options) -> str:
    parallel = options.parallel_tool_calls
    if parallel is None:
        # A model that was not trained on tools keeps making calls for as long as the grammar allows.
        parallel = not template.needs_tool_instructions(options)
    may_think = THINK in template.text and not prompt.opening
    return tool_grammar.structured_reply(
        options, thinking=prompt.ends_in_reasoning, may_think=may_think, parallel=parallel
    )
