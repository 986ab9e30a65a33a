"""Chooses a reply's parser, and sets up its detokenizer."""

from collections.abc import Collection

from warmchat.constraints.tool_grammar import is_fully_structured
from warmchat.output.detokenizer import Detokenizer
from warmchat.output.parsers.interface import Parser
from warmchat.output.parsers.reply import CallPosition, ReplyParser, StartState
from warmchat.output.parsers.transformers_parser import TransformersParser
from warmchat.output.vocabulary import Vocabulary
from warmchat.prompt.builder import Prompt
from warmchat.prompt.template.render import Template
from warmchat.prompt.template.sources import PLAIN, RAW
from warmchat.protocol.options import Options
from warmchat.serving.model import LoadedModel


def describe_format(model: LoadedModel) -> str:
    """For the banner."""
    template = model.prompts.template
    if template.own_format:
        return f"{template.own_format.name} format"
    if template.source == RAW:
        return "none"
    if not template.traits.takes_tools:
        return "not in the template, so the server describes tools itself"
    if model.response_parser:
        return "parsed by the tokenizer's response_template"
    return "in an unknown format, so the server describes tools itself"


def stop_strings(template: Template, prompt: Prompt, options: Options) -> list[str]:
    """A fully structured reply has none, because its grammar decides where it ends."""
    if is_fully_structured(options):
        return []
    return [*(options.stop or ()), *(() if prompt.is_raw else template.stops)]


def new_detokenizer(
    model: LoadedModel, prompt: Prompt, options: Options, end_tokens: Collection[int], *, has_grammar: bool
) -> Detokenizer:
    template = model.prompts.template
    if prompt.opening or prompt.is_raw:  # the reply continues the prompt's text
        previous_token = prompt.tokens[-1]
        skip_space = _tokenizer_dropped_space(prompt, model.vocabulary)
    else:
        previous_token = None
        skip_space = template.source == PLAIN or template.space_before_reply == " " or is_fully_structured(options)
    return Detokenizer(
        model.vocabulary,
        stop_strings(template, prompt, options),
        end_tokens,
        after=previous_token,
        skip_space=skip_space,
        parser=_new_parser(model, prompt, options, has_grammar=has_grammar),
        min_tokens=options.min_tokens or 0,
        one_call=options.parallel_tool_calls is False,
    )


def _tokenizer_dropped_space(prompt: Prompt, vocabulary: Vocabulary) -> bool:
    """Whether the reply's opening ends in a space that its tokens lack, as with T5's tokenizer."""
    return prompt.opening.endswith(" ") and not vocabulary.label(prompt.tokens[-1]).endswith(" ")


def _new_parser(model: LoadedModel, prompt: Prompt, options: Options, *, has_grammar: bool) -> Parser | None:
    template = model.prompts.template
    if prompt.is_raw:
        return None
    id_source = f"{options.seed} {len(prompt.tokens)} {prompt.dropped}"  # not the text, which may hold a secret
    # transformers' parser knows only the model's own markup, and only from the start of a reply.
    uses_our_markup = is_fully_structured(options) or (options.tools and template.needs_tool_instructions(options))
    if model.response_parser and not (template.own_format or uses_our_markup or prompt.opening):
        parser = model.response_parser(prefix=prompt.text, tools=[tool.given() for tool in options.tools or ()])
        return TransformersParser(
            parser,
            template.response_template,
            model.vocabulary.specials,
            may_call=options.may_call,
            id_source=id_source,
        )
    position = _call_position(options, has_grammar=has_grammar)
    return ReplyParser(template.format, options.tools or (), position, _start_state(prompt), id_source)


def _start_state(prompt: Prompt) -> StartState:
    if prompt.opening:
        return "content"
    return "reasoning" if prompt.ends_in_reasoning else "undecided"


def _call_position(options: Options, *, has_grammar: bool) -> CallPosition:
    if not options.may_call:
        return "nowhere"
    if is_fully_structured(options):
        return "only" if options.must_call else "first"
    return "anywhere" if has_grammar else "leniently"
