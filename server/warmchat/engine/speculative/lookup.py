"""Guesses that a reply goes on as it did the last time that the conversation had the same few tokens."""

from collections.abc import Sequence as Many

from warmchat.engine.sequence import Sequence
from warmchat.engine.speculative.draft_tokens import DraftToken, Kind
from warmchat.engine.speculative.speculator import DraftBudget

# How many tokens match, and how often the next one does too.
KINDS = {
    length: Kind(f"lookup {length}", prior)
    for length, prior in ((1, 0.15), (2, 0.3), (3, 0.45), (5, 0.6), (8, 0.75), (16, 0.88))
}


class Lookup:
    def __init__(self, least_chance: float = 0.0) -> None:
        """A first guess with less than `least_chance` is left to the next proposer."""
        self._least_chance = least_chance
        self._texts: dict[Sequence, str] = {}  # one character for each token, as strings are searched in C

    def propose(self, sequences: Many[Sequence], budget: DraftBudget) -> None:
        for sequence in sequences:
            # Not in the server's own tokens: the count of guesses would tell a client what they are.
            text = self._texts.get(sequence, "")
            new = sequence.tokens[max(sequence.request.shared_length, sequence.request.hidden_length) + len(text) :]
            text = self._texts[sequence] = text + "".join(map(chr, _plain(sequence, new)))
            length, place = _longest_match(text)
            if not length or sequence.draft.acceptance.chance(KINDS[length]) < self._least_chance:
                continue
            period, chance = text[place:], 1.0
            while len(sequence.draft.tokens) < budget.most[sequence] and budget.is_worth(
                chance, len(sequence.draft.tokens)
            ):
                count = len(sequence.draft.tokens)
                kind = KINDS[max(known for known in KINDS if known <= length + count)]
                sequence.draft.tokens.append(
                    DraftToken(ord(period[count % len(period)]), kind, sequence.draft.acceptance.chance(kind))
                )
                chance *= sequence.draft.tokens[-1].chance

    def end(self, sequence: Sequence) -> None:
        self._texts.pop(sequence, None)

    def forget(self, session: str) -> None:
        pass

    def close(self) -> None:
        self._texts.clear()


def _plain(sequence: Sequence, tokens: list[int]) -> list[int]:
    return list(map(sequence.request.placeholders.token, tokens)) if sequence.request.placeholders else tokens


def _longest_match(text: str) -> tuple[int, int]:
    """How much of the text's end it has had before, and where the latest such match ends."""
    best, end = (0, 0), len(text) - 1
    for length in KINDS:
        if (start := text.rfind(text[-length:], 0, end)) < 0 or length >= len(text):
            break
        best, end = (length, start + length), start + length
    return best
