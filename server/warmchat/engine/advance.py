"""Applies a step's output to a sequence. A function returns the finish reason, or None if the sequence goes on."""

from functools import partial

from warmchat.engine.sequence import Sequence
from warmchat.engine.step import Outcome
from warmchat.engine.stopping import Reason
from warmchat.runners.interface import LazySample
from warmchat.sampling.params import Choice, LogitsRow
from warmchat.sampling.sampler import scored


def advance(outcome: Outcome) -> Reason | None:
    sequence, logits = outcome.sequence, outcome.logits
    if sequence.beam_count:
        return _advance_search(sequence, logits)
    sequence.computed += outcome.extended
    if sequence.scoring:
        _score_prompt(sequence, logits)
        logits = logits[-1:]
    if sequence.pending:
        sequence.request.listener.on_prefill(sequence.computed, len(sequence.tokens))
        return None
    if not sequence.request.criterion.max_tokens:  # the request was for a prefill or for scores alone
        return "stop"
    if sequence.search:
        return _advance_search(sequence, logits)
    return _sample_and_verify(sequence, outcome.picks or [partial(sequence.sample, row) for row in logits])


def emit(sequence: Sequence, choice: Choice) -> Reason | None:
    """Append a token, and give it to the listener."""
    request = sequence.request
    stopped = request.listener.on_token(choice)
    sequence.tokens.append(choice.token)
    sequence.run_alone = False
    return "stop" if stopped else request.criterion.after(choice.token, sequence.generated)


def emit_agreed(sequence: Sequence) -> Reason | None:
    """Give the listener the new tokens that all beams of a search have in common."""
    assert sequence.search
    sequence.follow_leading_beam()
    agreed = sequence.search.take_agreed()
    if agreed is None:
        return "cancelled"
    for choice in agreed:
        sequence.run_alone = False
        if sequence.request.listener.on_token(choice):
            return "stop"
    return sequence.search.leader.reason


def _score_prompt(sequence: Sequence, logits: list[LogitsRow]) -> None:
    scoring, request = sequence.scoring, sequence.request
    assert scoring
    for row in logits[: sequence.prompt_length - scoring.position]:
        token = sequence.tokens[scoring.position]
        if request.placeholders:
            token = request.placeholders.token(token)
        request.listener.on_prompt_token(scoring.position, scored(row, token, scoring.sampling))
        scoring.position += 1
    if scoring.position >= sequence.prompt_length:
        sequence.scoring = None


def _advance_search(sequence: Sequence, logits: list[LogitsRow]) -> Reason | None:
    assert sequence.search and sequence.allocation
    request = sequence.request
    sequence.search.advance(logits, sequence.allocation, request.sampling, request.criterion, request.logits_processor)
    return emit_agreed(sequence)


def _sample_and_verify(sequence: Sequence, picks: list[LazySample]) -> Reason | None:
    """Emit a token for each pick, and stop after the first that differs from the draft token at its position.

    The later picks come from logits that were computed on top of that rejected draft token.
    """
    draft = sequence.draft
    draft.acceptance.decay()
    if not draft.tokens:
        return emit(sequence, picks[0]())
    draft_tokens, scheduled = draft.tokens, draft.scheduled
    draft.clear()
    sequence.counts.proposed += scheduled
    for index, pick in enumerate(picks):
        choice = pick()
        is_accepted = False
        if index < len(draft_tokens):
            is_match = draft_tokens[index].token == choice.token
            # The first draft token that was left out of the batch still tells how good its kind is.
            draft.acceptance.record(draft_tokens[index].kind, is_match)
            is_accepted = is_match and index < scheduled
        if is_accepted:
            sequence.counts.accepted += 1
        reason = emit(sequence, choice)
        if reason or not is_accepted:
            return reason
        sequence.computed += 1  # this step computed the accepted token's KV
    return None
