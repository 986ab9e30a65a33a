"""Moves a sequence on by what a step gave it. Each function returns the reason why it has ended, if it has."""

from functools import partial

from warmchat.engine.sequence import Sequence
from warmchat.engine.step import Outcome
from warmchat.engine.stopping import Reason
from warmchat.runners.interface import Pick
from warmchat.sampling.params import Choice, LogitsRow
from warmchat.sampling.sampler import scored


def advance(outcome: Outcome) -> Reason | None:
    sequence, rows = outcome.sequence, outcome.logits
    if sequence.beam_count:
        return _search(sequence, rows)
    sequence.computed += outcome.extended
    if sequence.scoring:
        _score(sequence, rows)
        rows = rows[-1:]
    if sequence.pending:
        sequence.request.listener.on_prefill(sequence.computed, len(sequence.tokens))
        return None
    if not sequence.request.criterion.max_tokens:
        return "stop"
    if sequence.search:
        return _search(sequence, rows)
    return _check(sequence, outcome.picks or [partial(sequence.sample, row) for row in rows])


def emit(sequence: Sequence, choice: Choice) -> Reason | None:
    stopped = sequence.request.listener.on_token(choice)
    sequence.tokens.append(choice.token)
    sequence.run_alone = False
    return "stop" if stopped else sequence.request.criterion.after(choice.token, sequence.generated)


def emit_agreed(sequence: Sequence) -> Reason | None:
    assert sequence.search
    sequence.follow_leading_beam()
    if (agreed := sequence.search.take_agreed()) is None:
        return "cancelled"
    sequence.run_alone &= not agreed
    return "stop" if any(map(sequence.request.listener.on_token, agreed)) else sequence.search.leader.reason


def _score(sequence: Sequence, rows: list[LogitsRow]) -> None:
    scoring = sequence.scoring
    assert scoring
    for row in rows[: sequence.prompt_length - scoring.position]:
        token = sequence.tokens[scoring.position]
        token = sequence.request.placeholders.token(token) if sequence.request.placeholders else token
        sequence.request.listener.on_prompt_token(scoring.position, scored(row, token, scoring.sampling))
        scoring.position += 1
    if scoring.position >= sequence.prompt_length:
        sequence.scoring = None


def _search(sequence: Sequence, rows: list[LogitsRow]) -> Reason | None:
    assert sequence.search and sequence.allocation
    sequence.search.advance(
        rows,
        sequence.allocation,
        sequence.request.sampling,
        sequence.request.criterion,
        sequence.request.logits_processor,
    )
    return emit_agreed(sequence)


def _check(sequence: Sequence, picks: list[Pick]) -> Reason | None:
    """Emit a token from each row, until one differs from the guess that the next row rests on."""
    draft, sequence.draft.tokens = sequence.draft.tokens, []
    sequence.counts.proposed += sequence.draft.scheduled
    sequence.draft.scheduled = 0
    sequence.draft.acceptance.age()
    for index, pick in enumerate(picks):
        choice, guess = pick(), draft[index] if index < len(draft) else None
        if guess:  # even one that was not worth a row says how good its kind is
            sequence.draft.acceptance.note(guess.kind, guess.token == choice.token)
        is_accepted = guess is not None and guess.token == choice.token and index + 1 < len(picks)
        sequence.counts.accepted += is_accepted
        if (reason := emit(sequence, choice)) or not is_accepted:
            return reason
        sequence.computed += 1
    return None
