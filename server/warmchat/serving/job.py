"""A prompt and its options, checked against the model and ready for `Generator.start`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from warmchat.constraints.logits_processor import OptionsProcessor, needs_logits_processor
from warmchat.engine.beams import BeamSearch
from warmchat.output.beam_stops import BeamStops
from warmchat.output.detokenizer import Detokenizer
from warmchat.prompt.builder import Prompt
from warmchat.protocol.options import Options
from warmchat.serving.grammar_choice import choose_grammar, with_loose_schemas
from warmchat.serving.model import LoadedModel
from warmchat.serving.options import check_token_ids
from warmchat.serving.parser_choice import new_detokenizer, stop_strings
from warmchat.serving.reasoning_limit import ReasoningLimit, reasoning_budget
from warmchat.serving.reply_validation import ReplyValidator


@dataclass(frozen=True, slots=True)
class Job:
    """A job can be run only once, because its logits processor and beam stops keep state."""

    prompt: Prompt
    options: Options
    max_tokens: int  # 0 for a prompt-only job, which prefills or scores its prompt and generates nothing
    end_tokens: frozenset[int]
    new_detokenizer: Callable[[], Detokenizer]
    logits_processor: OptionsProcessor | None = None
    validator: ReplyValidator | None = None  # set if the reply follows a grammar
    beam_stops: BeamStops | None = None  # set for a beam search

    def with_seed(self, seed: int) -> "Job":
        """A job for another reply, for which nothing is compiled again. This one must not have run."""
        return replace(
            self,
            options=self.options.model_copy(update={"seed": seed}),
            logits_processor=self.logits_processor.fork() if self.logits_processor else None,
            beam_stops=self.beam_stops.fork() if self.beam_stops else None,
        )

    def reasoning_limit(self, model: LoadedModel, detokenizer: Detokenizer, replay: Sequence[int]) -> ReasoningLimit:
        """The reasoning of a beam search is never closed."""
        budget = reasoning_budget(self.options, model.context - len(self.prompt.tokens))
        end_tokens = model.end_tokens - set(self.options.stop_token_ids or ())
        max_tokens = 0 if self.beam_stops else self.max_tokens
        return ReasoningLimit(detokenizer, model.vocabulary, budget, max_tokens, end_tokens, replay)

    def beam_search(self, replay: Sequence[int]) -> BeamSearch | None:
        """`replay` holds the tokens that a resumed reply has already sent."""
        if self.beam_stops is None:
            return None
        penalty = self.options.length_penalty
        return BeamSearch(self.options.beams or 1, 1 if penalty is None else penalty, self.beam_stops, replay)


def is_quick_to_build(options: Options) -> bool:
    """Whether `build_job` may run on the event loop. Otherwise it may compile a grammar or index the vocabulary."""
    return not (needs_logits_processor(options) or options.tools or options.beams or options.json_schema is not None)


def build_job(
    model: LoadedModel, prompt: Prompt, options: Options, *, reply: bool = True, loose: Collection[str] = ()
) -> Job:
    """`options` must be resolved already. With `reply=False` the job is prompt-only. Raises `Refusal`.

    See `with_loose_schemas` for `loose`.
    """
    template, enforced = model.prompts.template, with_loose_schemas(options, loose)
    room = model.context - len(prompt.tokens)
    max_tokens = min(options.max_tokens or room, room) if reply else 0
    end_tokens = model.end_tokens | set(options.stop_token_ids or ())
    check_token_ids(options, model.token_count)
    model.check(options, prompt, max_tokens)

    grammar = choose_grammar(model, prompt, enforced) if reply else None
    detokenizer_factory = partial(new_detokenizer, model, prompt, options, end_tokens, has_grammar=grammar is not None)
    if not reply:
        return Job(prompt, options, max_tokens, end_tokens, detokenizer_factory)

    logits_processor = None
    if grammar or needs_logits_processor(options):
        size = model.token_count
        visible = _visible_tokens(prompt, size, is_encoder_decoder=template.for_encoder)
        logits_processor = OptionsProcessor(options, visible, end_tokens, model.vocabulary, size, grammar)

    beam_stops = None
    if (options.beams or 1) > 1:
        endings = stop_strings(template, prompt, options)
        if options.parallel_tool_calls is False:
            endings.append(template.format.calls.tail.strip()[-1:] or "}")
        min_tokens = 0 if options.parallel_tool_calls is False else options.min_tokens or 0  # a call ends it earlier
        beam_stops = BeamStops(endings, model.vocabulary, detokenizer_factory, min_tokens)

    validator = ReplyValidator(enforced, prompt.opening) if grammar else None
    return Job(prompt, options, max_tokens, end_tokens, detokenizer_factory, logits_processor, validator, beam_stops)


def _visible_tokens(prompt: Prompt, vocabulary_size: int, *, is_encoder_decoder: bool) -> list[int]:
    """The prompt tokens that penalties and word lists may look at.

    Left out are placeholders (negative ids), an encoder's input, and the server's system prompt, which a client could
    otherwise probe through those options.
    """
    start = prompt.tokens.index(vocabulary_size) + 1 if is_encoder_decoder else prompt.hidden_length
    return [token for token in prompt.tokens[start:] if token >= 0]
