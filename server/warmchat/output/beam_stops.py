"""Tells a beam search which of its beams have come to a stop string."""

import copy
from collections.abc import Callable, Sequence

from warmchat.output.detokenizer import Detokenizer
from warmchat.output.vocabulary import Vocabulary


class BeamStops:
    """Only a tracker knows whether one counts. One follows what all beams agree on, and a copy of it reads the rest."""

    def __init__(self, endings: Sequence[str], vocabulary: Vocabulary, new_tracker: Callable[[], Detokenizer]) -> None:
        self._endings = [ending.encode() for ending in endings]
        self._vocabulary, self._new_tracker = vocabulary, new_tracker
        self._tracker = new_tracker()
        self._read: list[int] = []
        vocabulary.spell([])  # or the engine's thread would be the first to ask

    def __call__(self, reply: Sequence[int], agreed: int) -> bool:
        if not self._may_end(reply):
            return False
        if list(reply[: len(self._read)]) != self._read:  # the search has started again
            self._tracker, self._read = self._new_tracker(), []
        for token in reply[len(self._read) : min(agreed, len(reply) - 1)]:
            self._tracker.push(token)
            self._read.append(token)
        shared = {id(each): each for each in (self._vocabulary, self._vocabulary.specials)}
        tracker = copy.deepcopy(self._tracker, shared)
        for token in reply[len(self._read) :]:
            tracker.push(token)
        return tracker.stopped

    def _may_end(self, reply: Sequence[int]) -> bool:
        tail = self._vocabulary.spell(reply[-max(map(len, self._endings), default=0) - 1 :])
        last = len(self._vocabulary.spell(reply[-1:]))
        # A tag that is a special token has no spelling.
        return bool(self._endings) and (not last or any(end in tail[-len(end) - last :] for end in self._endings))
