"""A turn's options, checked against the model and made into what the engine and the tracker need."""

from collections.abc import Sequence
from typing import Literal

from warmchat.constraints import tool_grammar
from warmchat.constraints.grammar import Grammar, Unenforceable
from warmchat.constraints.logits_processor import OptionsProcessor, needs_logits_processor
from warmchat.constraints.validation import violation
from warmchat.engine.beams import BeamSearch
from warmchat.output.beam_stops import BeamStops
from warmchat.output.detokenizer import Detokenizer
from warmchat.output.parsers.markup import END_CALL, THINK, Parser, opens_thought
from warmchat.output.parsers.tags import Calls, TagParser
from warmchat.output.parsers.transformers_parser import TransformersParser
from warmchat.prompt.builder import Prompt
from warmchat.prompt.template_sources import PLAIN, RAW
from warmchat.protocol.errors import Refusal, bad_option
from warmchat.protocol.messages import Call
from warmchat.protocol.options import Options
from warmchat.serving.model import LoadedModel


def is_plain(options: Options) -> bool:
    """Whether a job with these options is made in no time. Any other belongs on a worker thread."""
    return not (needs_logits_processor(options) or options.tools or options.beams or options.json_schema is not None)


class Job:
    """Raises `Refusal`. A job is run once."""

    def __init__(self, model: LoadedModel, prompt: Prompt, options: Options, *, reply: bool = True) -> None:
        """`options` are resolved. Without a `reply`, the prompt is only scored."""
        self._model, self._template, self.prompt, self.options = model, model.prompts.template, prompt, options
        room = model.context - len(prompt.tokens)
        self.max_tokens = min(options.max_tokens or room, room) if reply else 0
        self.end_tokens = model.end_tokens | set(options.stop_token_ids or ())
        self._stops = [] if tool_grammar.fills_reply(options) else [*(options.stop or ()), *self._template.stops]
        self._is_thinking = opens_thought(prompt.text) and not prompt.opening
        self._check()
        self._grammar = self._compile() if reply else None
        self.steering: OptionsProcessor | None = None
        if reply and (self._grammar or needs_logits_processor(options)):
            size = model.runner.vocabulary
            self.steering = OptionsProcessor(
                options, self._seen(), self.end_tokens, model.vocabulary, size, self._grammar
            )
        self._beam_stops: BeamStops | None = None
        if reply and (options.beams or 1) > 1:
            endings = self._stops + [END_CALL] * (options.parallel_tool_calls is False)
            self._beam_stops = BeamStops(endings, model.vocabulary, self.tracker)

    @property
    def has_grammar(self) -> bool:
        return self._grammar is not None

    def tracker(self) -> Detokenizer:
        prompt, options, template = self.prompt, self.options, self._template
        carries_on = bool(prompt.opening) or template.source == RAW
        has_space = template.source == PLAIN or template.space_before_reply == " " or tool_grammar.fills_reply(options)
        return Detokenizer(
            self._model.vocabulary,
            self._stops,
            self.end_tokens,
            after=prompt.tokens[-1] if carries_on else None,
            skip_space=self._lost_its_space() if carries_on else has_space,
            parser=self._parser(),
            min_tokens=options.min_tokens or 0,
            one_call=options.parallel_tool_calls is False,
        )

    def search(self, said: Sequence[int]) -> BeamSearch | None:
        if self._beam_stops is None:
            return None
        penalty = self.options.length_penalty
        return BeamSearch(self.options.beams or 1, 1 if penalty is None else penalty, self._beam_stops, said)

    def fault_in(self, text: str, calls: Sequence[Call]) -> str | None:
        """Why a reply that has ended by itself is not what was asked for. Call it on a worker thread."""
        options = self.options
        held = {each.function.name: each.function for each in options.tools or ()}
        for function in (call["function"] for call in calls):
            tool = held.get(function["name"])
            is_held = tool and tool.parameters and (options.must_call or tool.strict)
            if tool and is_held and (fault := violation(function["arguments"], tool.parameters or {})):
                return f"the call of {tool.name} was made, but {fault}"
        if options.must_call and not calls:
            return "the call could not be read"
        if options.json_schema is not None and not calls:
            fault = violation(self.prompt.opening + text, options.json_schema)
            return fault and f"the reply was finished, but {fault}"
        return None

    def _lost_its_space(self) -> bool:
        """Whether the opening ends in a space that the tokenizer has dropped, as T5's does."""
        opening, last = self.prompt.opening, self.prompt.tokens[-1]
        return opening.endswith(" ") and not self._model.vocabulary.label(last).endswith(" ")

    def _seen(self) -> list[int]:
        """The tokens that the reply follows, less stand-ins, an encoder's input, and what steering could reveal."""
        tokens, size = self.prompt.tokens, self._model.runner.vocabulary
        start = tokens.index(size) + 1 if self._template.for_encoder else self.prompt.hidden
        return [token for token in tokens[start:] if token >= 0]

    def _check(self) -> None:
        options, runner, length = self.options, self._model.runner, len(self.prompt.tokens)
        for name in ("stop_token_ids", "logit_bias"):
            if (highest := max(map(int, getattr(options, name) or [0]))) >= runner.vocabulary:
                raise bad_option("invalid", name, f"there is no token {highest}: ids end at {runner.vocabulary - 1}")
        if options.scores_prompt and self._template.for_encoder:
            name = "prompt_logits" if options.prompt_logits else "prompt_logprobs"
            raise bad_option("unsupported", name, "an encoder-decoder model does not predict its prompt")
        if (options.beams or 1) > 1 and runner.rope_variant(length) != runner.rope_variant(
            length + max(0, self.max_tokens - 1)
        ):
            reason = "the reply could reach the length at which this model's positions change: lower max_tokens"
            raise bad_option("unsupported", "beams", reason)

    def _compile(self) -> Grammar | None:
        options, opening, has_tags = self.options, self.prompt.opening, self._template.writes_tags
        name = "tools" if options.json_schema is None else "json_schema"
        if options.json_schema is not None and options.may_call and not has_tags(options):
            raise bad_option("unsupported", name, "with this model, it can be combined only with strict tools")
        if tool_grammar.has_inexact_number(options):
            raise bad_option("unsupported", name, "the schema cannot be enforced: it has an integer beyond 2^53")
        if tool_grammar.fills_reply(options):
            may_think = THINK in self._template.text and not opening
            # A model that was not trained on calls goes on making them for as long as it may.
            parallel = options.parallel_tool_calls
            parallel = not self._template.describes_tools(options) if parallel is None else parallel
            lark = tool_grammar.whole_reply(options, thinking=self._is_thinking, may_think=may_think, parallel=parallel)
        elif options.tools and has_tags(options) and (tool_grammar.is_strict(options) or not options.may_call):
            lark, opening = tool_grammar.text_and_calls(options), ""
        else:
            return None
        if opening and options.must_call:
            raise bad_option("unsupported", "tool_choice", "a reply that must be a call cannot begin with given text")
        try:
            return self._model.grammars.compile(lark, opening)
        except Unenforceable as error:
            raise bad_option("unsupported", name, f"the schema cannot be enforced: {error}") from None
        except ValueError:
            text = "messages: the reply's opening does not begin JSON of this schema, on one line"
            raise Refusal("invalid", text, field="messages") from None

    def _parser(self) -> Parser | None:
        options, model, prompt = self.options, self._model, self.prompt
        if self._template.source == RAW:
            return None
        is_own = (
            tool_grammar.fills_reply(options)
            or prompt.opening
            or (options.tools and self._template.describes_tools(options))
        )
        if model.response_parser and not is_own:
            parser = model.response_parser(prefix=prompt.text, tools=[tool.given() for tool in options.tools or ()])
            return TransformersParser(parser, model.vocabulary.specials, may_call=options.may_call)
        start: Literal["fresh", "thinking", "speaking"] = "thinking" if self._is_thinking else "fresh"
        return TagParser(options.tools or (), self._place_of_calls(), "speaking" if prompt.opening else start)

    def _place_of_calls(self) -> Calls:
        if not self.options.may_call:
            return "nowhere"
        if tool_grammar.fills_reply(self.options):
            return "only" if self.options.must_call else "first"
        return "anywhere" if self._grammar else "bare"
