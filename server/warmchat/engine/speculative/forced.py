"""Proposes the tokens that a grammar forces, such as a schema's keys."""

from warmchat.engine.sequence import Sequence
from warmchat.engine.speculative.budget import DraftBudget
from warmchat.engine.speculative.draft_tokens import DraftKind, DraftToken

FORCED = DraftKind("forced", 1.0)


class Forced:
    def propose(self, sequences: list[Sequence], budget: DraftBudget) -> None:
        for sequence in sequences:
            if sequence.request.logits_processor:
                tokens = sequence.request.logits_processor.forced(sequence.reply)[: budget.max_tokens[sequence]]
                sequence.draft.tokens = [DraftToken(token, FORCED, 1.0) for token in tokens]

    def end(self, sequence: Sequence) -> None:
        pass

    def forget(self, session: str) -> None:
        pass

    def close(self) -> None:
        pass
