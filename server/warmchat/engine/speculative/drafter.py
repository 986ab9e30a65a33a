"""What a draft model and a draft head have in common: they draw the target's sampling noise, one step at a time.

A draft model's tokenizer may differ from the target's, so a drafter's own tokens are called pieces here.
"""

import bisect
import itertools
import math
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from warmchat.engine.sequence import Sequence
from warmchat.engine.speculative.budget import DraftBudget
from warmchat.engine.speculative.draft_tokens import DraftKind, DraftToken
from warmchat.engine.speculative.translation import Translation
from warmchat.sampling.params import LogitsRow, NoiseKeys
from warmchat.sampling.sampler import NoChoice

ANY = DraftKind("draft", 0.68, weight=4)  # all of the kinds below: the estimate for a token that is not yet drafted
# By the margin with which the draft model's choice beat its second one, noise included, in units of its logits.
# The priors are how often SmolLM3-3B then chose as SmolLM2-135M did, in open chat at a temperature of 0.7.
MARGINS, PRIORS = (0.75, 1.5, 2.5, 4.0), (0.36, 0.54, 0.69, 0.84, 0.96)
KINDS = [DraftKind(f"draft {index}", prior, ANY, weight=8) for index, prior in enumerate(PRIORS)]
# How often it chose the second one instead. At wider margins, that is too rare to be worth a leaf.
SECOND_KINDS = [DraftKind(f"second {index}", prior, weight=16) for index, prior in enumerate((0.24, 0.18, 0.13))]
SURE = 0.7  # another proposer's draft is kept if its first token is this likely
EACH_SEQUENCE = 0.25  # what a further sequence adds to a draft step, mostly on the host

State = TypeVar("State")


@dataclass(slots=True, eq=False)
class Draft(Generic[State]):
    """One sequence's draft while it is being written."""

    sequence: Sequence
    translation: Translation
    state: State  # what its drafter keeps between steps
    pieces: list[int] = field(default_factory=list)
    margins: list[float] = field(default_factory=list)  # of each piece
    proposed: list[DraftToken] = field(default_factory=list)
    has_ended: bool = False


class Drafter(ABC, Generic[State]):
    """A `Proposer`."""

    def __init__(self, vocabulary: int | None, step_cost: float, noise_keys: NoiseKeys | None = None) -> None:
        """`vocabulary` is the target's size if both have one tokenizer. Otherwise each request needs a `translation`.

        `step_cost` is the time of a draft step over that of a target step.
        """
        self._vocabulary, self._step_cost, self._noise_keys = vocabulary, step_cost, noise_keys

    def propose(self, sequences: list[Sequence], budget: DraftBudget) -> None:
        wanted = [each for each in sequences if self._can_improve(each, budget)]
        drafts = writing = [draft for each in wanted if (draft := self._begin(each, budget))]
        while writing:
            for draft, logits in self._step(writing):
                self._extend(draft, logits)
            writing = [draft for draft in writing if self._should_continue(draft, budget)]
        for draft in drafts:
            state = draft.sequence.draft
            if draft.pieces and not draft.proposed:
                state.acceptance.record(ANY, is_match=False)
            elif draft.proposed and (not state.tokens or _expected(draft.proposed) > _expected(state.tokens)):
                state.tokens = draft.proposed[: budget.max_tokens[draft.sequence]]

    @abstractmethod
    def _begin(self, sequence: Sequence, budget: DraftBudget) -> Draft[State] | None:
        """None if it cannot draft for this sequence now."""

    @abstractmethod
    def _step(self, drafts: list[Draft[State]]) -> list[tuple[Draft[State], LogitsRow]]:
        """The logits for each draft's next piece. A draft that has no pieces yet may get none, and then ends."""

    @abstractmethod
    def _has_room(self, draft: Draft[State]) -> bool:
        """Whether it can take another step."""

    def _proposing_cost(self, budget: DraftBudget) -> float:
        return self._step_cost * (1 + EACH_SEQUENCE * (budget.decoding - 1))

    def _can_improve(self, sequence: Sequence, budget: DraftBudget) -> bool:
        """Whether it is worth a step, beside what an earlier proposer has found."""
        chance, found = sequence.draft.acceptance.chance(ANY), sequence.draft.tokens
        if found and found[0].chance >= min(SURE, chance):
            return False
        return budget.is_worthwhile(sequence, [], chance, self._proposing_cost(budget))

    def _should_continue(self, draft: Draft[State], budget: DraftBudget) -> bool:
        sequence, count = draft.sequence, len(draft.pieces)
        if not count or draft.has_ended or count >= budget.max_tokens[sequence]:
            return False
        # A piece that has not added a token of the target's has cost as much as one that has.
        chance = sequence.draft.acceptance.chance(ANY) ** (1 + max(0, count - len(draft.proposed)))
        is_worthwhile = budget.is_worthwhile(sequence, draft.proposed, chance, self._proposing_cost(budget))
        return is_worthwhile and self._has_room(draft)

    def _extend(self, draft: Draft[State], logits: LogitsRow) -> None:
        """Choose the next piece, with the noise that the target will draw for its next token."""
        from warmchat.sampling.gumbel import gumbel_two_best  # Numba stays out of a server over an outside engine

        sequence, sampling = draft.sequence, draft.sequence.request.sampling
        if self._vocabulary:
            logits = self._processed(draft, logits[: self._vocabulary], self._vocabulary)
        position = sequence.generated + len(draft.proposed)
        keys = sampling.noise_keys if self._vocabulary else self._noise_keys
        piece, second, margin = gumbel_two_best(logits, float(sampling.temperature), sampling.seed, position, keys)
        draft.pieces.append(piece)
        draft.margins.append(margin)
        if (guesses := draft.translation.to_target(draft.pieces)) is None:
            draft.has_ended = True
            return
        chance, proposed = sequence.draft.acceptance.chance, []
        for guess, earlier in itertools.zip_longest(guesses, draft.proposed[: len(guesses)]):
            kind = KINDS[bisect.bisect(MARGINS, min(draft.margins[i] for i in guess.pieces))]
            proposed.append(DraftToken(guess.token, kind, chance(kind), earlier and earlier.second))
        draft.proposed = proposed
        if (rank := bisect.bisect(MARGINS, margin)) < len(SECOND_KINDS):
            _add_second(draft, second, SECOND_KINDS[rank])

    def _processed(self, draft: Draft[State], logits: LogitsRow, vocabulary: int) -> LogitsRow:
        """With the target's own tokens, the request's penalties and grammar can guide the draft model too."""
        if processor := draft.sequence.request.logits_processor:
            padded = np.pad(logits, (0, vocabulary - len(logits)), constant_values=-np.inf)
            with suppress(NoChoice):  # as after a draft token that ends the reply
                processed = processor.edits(draft.sequence.reply + draft.pieces).apply(padded)[: len(logits)]
                if np.isfinite(processed.max()):
                    return processed
        return logits


def _add_second(draft: Draft[State], piece: int, kind: DraftKind) -> None:
    """Offer the first token that would differ with this last piece as a second choice."""
    others = draft.translation.to_target([*draft.pieces[:-1], piece]) or []
    for index, (own, other) in enumerate(zip(draft.proposed, others, strict=False)):
        if own.token != other.token:
            chance = draft.sequence.draft.acceptance.chance(kind)
            draft.proposed[index] = own._replace(second=DraftToken(other.token, kind, chance))
            return


def _expected(tokens: list[DraftToken]) -> float:
    """How many of them will be accepted, on average."""
    return sum(math.prod(each.chance for each in tokens[: end + 1]) for end in range(len(tokens)))
