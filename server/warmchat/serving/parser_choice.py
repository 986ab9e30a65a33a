"""Chooses a reply's parser, and sets up its detokenizer."""

from collections.abc import Collection

from warmchat.constraints.tool_grammar import is_fully_structured
from warmchat.output.detokenizer import Detokenizer
from warmchat.output.parsers.markup import Parser
from warmchat.output.parsers.tags import CallPosition, StartState, TagParser
from warmchat.output.parsers.transformers_parser import TransformersParser
from warmchat.output.vocabulary import Vocabulary
from warmchat.prompt.builder import Prompt
from warmchat.prompt.template import Template
from warmchat.prompt.template_sources import PLAIN, RAW
from warmchat.protocol.options import Options
from warmchat.serving.model import LoadedModel


def stop_strings(template: Template, options: Options) -> list[str]:
    """A fully structured reply has none, because its grammar decides where it ends."""
    if is_fully_structured(options):
        return []
    return [*(options.stop or ()), *template.stops]


def new_detokenizer(
    model: LoadedModel, prompt: Prompt, options: Options, end_tokens: Collection[int], *, has_grammar: bool
) -> Detokenizer:
    template = model.prompts.template
    if prompt.opening or template.source == RAW:  # the reply continues the prompt's text
        previous_token = prompt.tokens[-1]
        skip_space = _tokenizer_dropped_space(prompt, model.vocabulary)
    else:
        previous_token = None
        skip_space = template.source == PLAIN or template.space_before_reply == " " or is_fully_structured(options)
    return Detokenizer(
        model.vocabulary,
        stop_strings(template, options),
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
    if template.source == RAW:
        return None
    # transformers' parser knows only the model's own markup, and only from the start of a reply.
    uses_our_markup = is_fully_structured(options) or (options.tools and template.needs_tool_instructions(options))
    if model.response_parser and not uses_our_markup and not prompt.opening:
        parser = model.response_parser(prefix=prompt.text, tools=[tool.given() for tool in options.tools or ()])
        return TransformersParser(parser, model.vocabulary.specials, may_call=options.may_call)
    return TagParser(options.tools or (), _call_position(options, has_grammar=has_grammar), _start_state(prompt))


def _start_state(prompt: Prompt) -> StartState:
    if prompt.opening:
        return "content"
    return "reasoning" if prompt.ends_in_reasoning else "undecided"


def _call_position(options: Options, *, has_grammar: bool) -> CallPosition:
    if not options.may_call:
        return "nowhere"
    if is_fully_structured(options):
        return "only" if options.must_call else "first"
    return "anywhere" if has_grammar else "bare"
