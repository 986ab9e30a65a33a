"""Keeps two sequences from computing the same prefix at once.

A sequence's pages enter the prefix index when it ends. If another prompt with the same start arrives before that, the
running sequence, its leader, shares the pages that it has so far, and the newcomer waits for the rest.
"""

from typing import NamedTuple

from warmchat.cache.interface import Cache
from warmchat.cache.types import common_prefix
from warmchat.engine.sequence import Sequence, Status


class _Wait(NamedTuple):
    leader: Sequence
    length: int  # that the leader must have computed

    @property
    def is_over(self) -> bool:
        leader = self.leader
        is_advancing = leader.status is Status.RUNNING and leader.request.listener.has_room()
        return not is_advancing or leader.computed >= self.length


class SharedPrefills:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._waits: dict[Sequence, _Wait] = {}  # by follower
        # Found to have no leader, so it is not compared again in every step in which it waits for memory.
        self._leaderless: Sequence | None = None

    def follow(self, sequence: Sequence, running: list[Sequence]) -> bool:
        """Put what the running sequences have of its prompt into the cache. Return whether it should wait for more."""
        if sequence.scoring or sequence is self._leaderless:  # a scored prompt is computed anew in any case
            return False
        lengths = {leader: _shareable_length(leader, sequence) for leader in running}
        leader = max(lengths, key=lambda each: (lengths[each], each.computed), default=None)
        if leader and lengths[leader]:
            assert leader.allocation
            awaited = self._cache.share(leader.allocation, leader.tokens[: leader.computed], lengths[leader])
            if not (wait := _Wait(leader, awaited)).is_over:
                self._waits[sequence] = wait
                return True
        self._leaderless = sequence
        return False

    def is_waiting(self, sequence: Sequence) -> bool:
        return sequence in self._waits

    def end_waits(self) -> None:
        """Call it before admitting sequences."""
        self._waits = {each: wait for each, wait in self._waits.items() if not wait.is_over}

    def clear(self) -> None:
        self._waits, self._leaderless = {}, None

    def drop(self, sequence: Sequence) -> None:
        """It is leaving the queue or the batch, so it neither follows nor leads."""
        self._leaderless = None
        self._waits = {each: wait for each, wait in self._waits.items() if sequence not in (each, wait.leader)}

    def tokens_to_first_reply(self, sequence: Sequence) -> int:
        """The prefill that is left until it, or a follower, has a token. So a long prompt holds up no short one."""
        lengths = [len(follower.tokens) for follower, wait in self._waits.items() if wait.leader is sequence]
        return min([len(sequence.tokens), *lengths]) - sequence.computed


def _shareable_length(leader: Sequence, follower: Sequence) -> int:
    """How many of the follower's leading tokens get the same KV in the leader."""
    if leader.scoring or leader.search or leader.rope_variant != follower.rope_variant:
        return 0
    ours, theirs = leader.request, follower.request
    tokens = leader.tokens
    if (ours.owner, ours.shared_length) != (theirs.owner, theirs.shared_length):
        tokens = tokens[: min(ours.shared_length, theirs.shared_length)]
    length = min(common_prefix(tokens, follower.tokens), len(follower.tokens) - 1)  # the last is needed for its logits
    return length if ours.listener.has_room() else min(length, leader.computed)  # it may be paused for long
