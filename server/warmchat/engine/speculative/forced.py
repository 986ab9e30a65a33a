"""Guesses the tokens that a grammar leaves no choice about, such as a schema's keys."""

from collections.abc import Sequence as Many

from warmchat.engine.sequence import Sequence
from warmchat.engine.speculative.draft_tokens import DraftToken, Kind
from warmchat.engine.speculative.speculator import DraftBudget

FORCED = Kind("forced", 1.0)


class Forced:
    def propose(self, sequences: Many[Sequence], budget: DraftBudget) -> None:
        for sequence in sequences:
            if sequence.request.logits_processor:
                tokens = sequence.request.logits_processor.forced(sequence.reply)[: budget.most[sequence]]
                sequence.draft.tokens = [DraftToken(token, FORCED, 1.0) for token in tokens]

    def end(self, sequence: Sequence) -> None:
        pass

    def forget(self, session: str) -> None:
        pass

    def close(self) -> None:
        pass
