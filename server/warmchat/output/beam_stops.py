"""Tells a beam search which of its beams have come to a stop string."""

import copy
from collections.abc import Callable, Sequence

from warmchat.output.detokenizer import Detokenizer
from warmchat.output.vocabulary import Vocabulary


class BeamStops:
    """Only a detokenizer can tell whether a stop string counts.

    One detokenizer follows the tokens that all beams agree on, and a copy of it is given the rest of a beam.
    """

    def __init__(
        self,
        endings: Sequence[str],
        vocabulary: Vocabulary,
        new_detokenizer: Callable[[], Detokenizer],
        min_tokens: int = 0,
    ) -> None:
        self._endings = [ending.encode() for ending in endings]
        self._vocabulary, self._new_detokenizer = vocabulary, new_detokenizer
        self._min_tokens = min_tokens
        self._detokenizer = new_detokenizer()
        self._consumed: list[int] = []
        vocabulary.spell([])  # build the spelling table now, so that the engine's thread never has to

    def fork(self) -> "BeamStops":
        """For another search."""
        forked = copy.copy(self)
        forked._detokenizer, forked._consumed = self._new_detokenizer(), []
        return forked

    def __call__(self, reply: Sequence[int], agreed: int) -> bool:
        if len(reply) < self._min_tokens or not self._may_end(reply):
            return False
        if list(reply[: len(self._consumed)]) != self._consumed:  # the search has started again
            self._detokenizer, self._consumed = self._new_detokenizer(), []
        for token in reply[len(self._consumed) : min(agreed, len(reply) - 1)]:
            self._detokenizer.push(token)
            self._consumed.append(token)
        shared = {id(each): each for each in (self._vocabulary, self._vocabulary.specials)}
        detokenizer = copy.deepcopy(self._detokenizer, shared)
        for token in reply[len(self._consumed) :]:
            detokenizer.push(token)
        return detokenizer.stopped

    def _may_end(self, reply: Sequence[int]) -> bool:
        """A quick test on the last bytes, which spares most beams the copy."""
        tail = self._vocabulary.spell(reply[-max(map(len, self._endings), default=0) - 1 :])
        last = len(self._vocabulary.spell(reply[-1:]))
        # A tag that is a special token has no spelling.
        return bool(self._endings) and (not last or any(end in tail[-len(end) - last :] for end in self._endings))
