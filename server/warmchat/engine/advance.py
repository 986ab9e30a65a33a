"""Applies a step's output to a sequence. A function returns the finish reason, or None if the sequence goes on."""

from functools import partial

from warmchat.engine.sequence import Sequence
from warmchat.engine.step import Outcome
from warmchat.engine.stopping import Reason
from warmchat.runners.interface import LazySample, Runner, TreeRunner
from warmchat.sampling.params import Choice, LogitsRow
from warmchat.sampling.sampler import scored


def advance(outcome: Outcome, runner: Runner) -> Reason | None:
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
    picks = outcome.picks or [partial(sequence.sample, row) for row in logits]
    reason, row = _sample_and_verify(sequence, picks, runner)
    if outcome.hidden:
        sequence.draft.hidden = outcome.hidden[row - len(picks)]
    return reason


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


def _sample_and_verify(sequence: Sequence, picks: list[LazySample], runner: Runner) -> tuple[Reason | None, int]:
    """Emit a token for each pick, and stop after the first that differs from the draft token at its position.

    The later picks come from logits that were computed on top of that rejected draft token. If the token is a leaf of
    the step, though, the leaf's pick follows it. Also returns the index of the last pick that was used.
    """
    draft, start = sequence.draft, sequence.computed
    draft.acceptance.decay()
    if not draft.tokens:
        return emit(sequence, picks[0]()), 0
    draft_tokens, scheduled, leaves = draft.tokens, draft.scheduled, draft.leaves
    draft.clear()
    sequence.counts.proposed += scheduled + len(leaves)
    index, choice = 0, picks[0]()
    # The first draft token that was left out of the batch still tells how good its kind is.
    while index < len(draft_tokens) and draft.acceptance.judge(draft_tokens[index], choice.token) and index < scheduled:
        if reason := _accept(sequence, choice):
            return reason, index
        index += 1
        choice = picks[index]()
    if index in leaves and (second := draft_tokens[index].second) and second.token == choice.token:
        assert isinstance(runner, TreeRunner) and sequence.allocation
        place = scheduled + leaves.index(index)
        runner.move_kv(sequence.allocation.pages, start + place, start + index)
        return _accept(sequence, choice) or emit(sequence, picks[1 + place]()), 1 + place
    return emit(sequence, choice), index


def _accept(sequence: Sequence, choice: Choice) -> Reason | None:
    sequence.counts.accepted += 1
    reason = emit(sequence, choice)
    if not reason:
        sequence.computed += 1  # this step computed its KV
    return reason
