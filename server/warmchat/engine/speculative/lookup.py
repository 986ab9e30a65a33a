"""Prompt lookup (n-gram) drafts: proposes what followed the last time that the sequence had its last few tokens."""

from warmchat.engine.sequence import Sequence
from warmchat.engine.speculative.budget import DraftBudget
from warmchat.engine.speculative.draft_tokens import DraftKind, DraftToken

# By the length of the matching n-gram. The prior is how often the token after such a match is right too.
KINDS = {
    length: DraftKind(f"lookup {length}", prior)
    for length, prior in ((1, 0.15), (2, 0.3), (3, 0.45), (5, 0.6), (8, 0.75), (16, 0.88))
}


class Lookup:
    def __init__(self) -> None:
        self._texts: dict[Sequence, str] = {}  # one character for each token, as strings are searched in C

    def propose(self, sequences: list[Sequence], budget: DraftBudget) -> None:
        for sequence in sequences:
            draft, text = sequence.draft, self._update_text(sequence)
            length, end = _longest_match(text)
            if draft.tokens or not length:
                continue
            continuation = text[end:]
            for count in range(budget.max_tokens[sequence]):
                kind = KINDS[max(known for known in KINDS if known <= length + count)]
                chance = draft.acceptance.chance(kind)
                # The first one is proposed in any case, since even an unverified token shows how good its kind is.
                if count and not budget.is_worthwhile(sequence, draft.tokens, chance):
                    break
                token = ord(continuation[count % len(continuation)])  # past its end, assume that it repeats
                draft.tokens.append(DraftToken(token, kind, chance))

    def end(self, sequence: Sequence) -> None:
        self._texts.pop(sequence, None)

    def forget(self, session: str) -> None:
        pass

    def close(self) -> None:
        self._texts.clear()

    def _update_text(self, sequence: Sequence) -> str:
        """The server's own tokens are left out: the count of draft tokens in the usage would reveal them."""
        request, text = sequence.request, self._texts.get(sequence, "")
        new = sequence.tokens[max(request.shared_length, request.hidden_length) + len(text) :]
        if request.placeholders:
            new = [request.placeholders.token(token) for token in new]
        text += "".join(map(chr, new))
        self._texts[sequence] = text
        return text


def _longest_match(text: str) -> tuple[int, int]:
    """The longest length in `KINDS` for which the text's suffix occurs earlier, and where it last ends. Or zeros."""
    best, end = (0, 0), len(text) - 1
    for length in KINDS:
        start = text.rfind(text[-length:], 0, end)
        if start < 0 or length >= len(text):
            break
        end = start + length  # a longer match cannot end any later
        best = (length, end)
    return best
