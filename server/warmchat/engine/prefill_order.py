"""Decides whose prompt is read first."""

from collections.abc import Callable

from warmchat.engine.sequence import Sequence

OLDEST_FIRST_EVERY = 4  # the shortest prefill goes first, but in one step out of this many the oldest does


class PrefillOrder:
    """Owners take turns to go first. Within an owner it is shortest first, and now and then oldest first."""

    def __init__(self, size: Callable[[Sequence], int]) -> None:
        """`size` says how long a prefill counts as."""
        self._size = size
        # For each owner with a prefill, in round-robin order: in how many steps it has gone first.
        self._rounds: dict[bytes, int] = {}

    def for_next_step(self, sequences: list[Sequence]) -> list[Sequence]:
        """`sequences` are in order of admission."""
        owners = {sequence.request.owner for sequence in sequences}
        rounds = {owner: count for owner, count in self._rounds.items() if owner in owners}
        for sequence in sequences:
            rounds.setdefault(sequence.request.owner, 0)
        order: list[Sequence] = []
        for owner, count in rounds.items():
            own = [sequence for sequence in sequences if sequence.request.owner == owner]
            is_oldest_first = count % OLDEST_FIRST_EVERY == OLDEST_FIRST_EVERY - 1
            order += own if is_oldest_first else sorted(own, key=self._size)
        if order:
            first = order[0].request.owner
            rounds[first] = rounds.pop(first) + 1  # which also moves it to the back
        self._rounds = rounds
        return order
