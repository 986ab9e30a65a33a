"""Drafts with a head that came with the model. It has no cache of its own, so there is nothing to forget."""

from warmchat.cache.interface import Cache
from warmchat.engine.sequence import Sequence
from warmchat.engine.speculative.budget import DraftBudget
from warmchat.engine.speculative.drafter import Draft, Drafter
from warmchat.engine.speculative.translation import SameTokens
from warmchat.runners.interface import DraftHead, HeadInput, HiddenState
from warmchat.sampling.params import LogitsRow

# The output head is most of a draft step. A tokenizer gives its commonest tokens the lowest ids, so a draft is chosen
# among the lowest ids that hold all but a few of the sequence's recent tokens.
RECENT_TOKENS, COVERED_SHARE, FEWEST_IDS = 128, 0.95, 32768


def wanted_ids(tokens: list[int]) -> int:
    """How many of the lowest ids to draft from, after these tokens."""
    recent = sorted(tokens[-RECENT_TOKENS:])
    return max(FEWEST_IDS, recent[int(COVERED_SHARE * (len(recent) - 1))] + 1)


class HeadDrafter(Drafter[HiddenState]):
    def __init__(self, head: DraftHead, cache: Cache, vocabulary: int, step_cost: float) -> None:
        """`cache` is the target's."""
        super().__init__(vocabulary, step_cost)
        self._head, self._cache = head, cache

    def end(self, sequence: Sequence) -> None:
        pass

    def forget(self, session: str) -> None:
        pass

    def close(self) -> None:
        pass

    def _begin(self, sequence: Sequence, budget: DraftBudget) -> Draft[HiddenState] | None:
        hidden = sequence.draft.hidden
        return None if hidden is None else Draft(sequence, SameTokens([]), hidden)

    def _has_room(self, draft: Draft[HiddenState]) -> bool:
        assert draft.sequence.allocation
        return self._cache.grow(draft.sequence.allocation, len(draft.sequence.tokens) + len(draft.pieces))

    def _step(self, drafts: list[Draft[HiddenState]]) -> list[tuple[Draft[HiddenState], LogitsRow]]:
        wanted = max(wanted_ids(draft.sequence.tokens) for draft in drafts)
        logits, hidden = self._head.step([_input(draft) for draft in drafts], wanted)
        for draft, state in zip(drafts, hidden, strict=True):
            draft.state = state
        return list(zip(drafts, logits, strict=True))


def _input(draft: Draft[HiddenState]) -> HeadInput:
    sequence = draft.sequence
    assert sequence.allocation
    token, pages = (draft.pieces or sequence.tokens)[-1], sequence.allocation.pages
    variant, offset = sequence.rope_variant, sequence.rope_offset
    return HeadInput(token, draft.state, sequence.computed, len(draft.pieces), pages, variant, rope_offset=offset)
