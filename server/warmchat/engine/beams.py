"""Beam search, by the rules of transformers' `generate` with its default `early_stopping`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from warmchat.cache.interface import Allocation, Cache, common_prefix
from warmchat.engine.logits_processor import LogitsProcessor
from warmchat.engine.stopping import Reason, StoppingCriterion
from warmchat.sampling.params import Choice, LogitsRow, SamplingParams
from warmchat.sampling.sampler import NoChoice, log_total, scored


@dataclass(slots=True)
class Beam:
    tokens: list[int]  # of the reply
    choices: list[Choice]
    score: float
    allocation: Allocation  # has KV for all but the last token; siblings have the same one until `allocate`
    reason: Reason | None = None


class BeamSearch:
    def __init__(
        self,
        width: int,
        length_penalty: float,
        ends: Callable[[Sequence[int], int], bool] = lambda reply, agreed: False,
        said: Sequence[int] = (),
    ) -> None:
        """`ends` says whether a reply's last token completes a stop string, and is told how much of it is agreed on.

        `said` has been given out already.
        """
        self._width, self._length_penalty, self._ends = width, length_penalty, ends
        self.said = list(said)
        self.running: list[Beam] = []  # best first
        self._best: Beam | None = None  # of those that have ended
        self._scores: list[float] = []  # of the best few of those
        self._allocations: list[Allocation] = []

    @property
    def leader(self) -> Beam:
        """The winner, once the search is over."""
        return self._best if self._best and not self.running else self.running[0]

    def advance(
        self,
        rows: Sequence[LogitsRow],
        allocation: Allocation,
        sampling: SamplingParams,
        criterion: StoppingCriterion,
        logits_processor: LogitsProcessor | None,
    ) -> None:
        """Take a row for each running beam. At first there is one, which follows the prompt in `allocation`."""
        if not self.running:
            self.running, self._allocations = [Beam([], [], 0.0, allocation)], [allocation]
        parents = self.running
        running: list[Beam] = []
        count = max(2, 1 + len(criterion.end_tokens)) * self._width
        for rank, (score, index, token) in enumerate(self._candidates(rows, count, logits_processor)):
            if len(running) == self._width:
                break
            parent = parents[index]
            tokens, choices = [*parent.tokens, token], [*parent.choices, scored(rows[index], token, sampling)]
            reason = "stop" if self._ends(tokens, len(self.said)) else criterion.after(token, len(tokens))
            beam = Beam(tokens, choices, score, parent.allocation, reason)
            if not reason:
                running.append(beam)
            elif rank < self._width:
                self._finish(beam)
        if not (running or self._best):
            raise NoChoice
        is_settled = running and len(self._scores) == self._width and self._final(running[0]) <= self._scores[-1]
        self.running = [] if is_settled else running

    def cut_short(self) -> None:
        self._finish(replace(self.running[0], reason="length"))
        self.running = []

    def take_agreed(self) -> list[Choice] | None:
        """What has become certain. None if that contradicts what was said, as a search run again may on a GPU."""
        tokens, start = self.leader.tokens, len(self.said)
        rivals = [*self.running, *filter(None, [self._best])]
        agreed = min(common_prefix(tokens, beam.tokens) for beam in rivals)
        if common_prefix(tokens, self.said) < (min(agreed, start) if self.running else start):
            return None
        self.said += tokens[start:agreed]
        return self.leader.choices[start:agreed]

    def allocate(self, cache: Cache, prompt_length: int) -> bool:
        """Give each beam a lease of its own, with room for its last token. False if memory is short."""
        self._release(cache, [beam.allocation for beam in (*self.running, *filter(None, [self._best]))])
        length = prompt_length + len(self.running[0].tokens)
        for index, beam in enumerate(self.running):
            if any(other.allocation is beam.allocation for other in self.running[:index]):
                if not (twin := cache.fork(beam.allocation, length - 1)):
                    return False
                beam.allocation = twin
                self._allocations.append(twin)
            if not cache.grow(beam.allocation, length):
                return False
        return True

    def reset(self, cache: Cache, keep: Allocation) -> None:
        """The search starts again if it is ever run again."""
        self._release(cache, [keep])
        self.running, self._best, self._scores, self._allocations = [], None, [], []

    def _release(self, cache: Cache, kept: list[Allocation]) -> None:
        for allocation in [allocation for allocation in self._allocations if allocation not in kept]:
            self._allocations.remove(allocation)
            cache.release(allocation, [])

    def _candidates(
        self, rows: Sequence[LogitsRow], count: int, logits_processor: LogitsProcessor | None
    ) -> list[tuple[float, int, int]]:
        """The best continuations: score, beam and token."""
        found = []
        for index, (beam, row) in enumerate(zip(self.running, rows, strict=True)):
            scores = row - np.float32(log_total(row))
            scores = (logits_processor.apply(scores, beam.tokens) if logits_processor else scores) + np.float32(
                beam.score
            )
            best = np.argpartition(scores, -min(count, len(scores)))[-count:].tolist()
            found += [(float(scores[token]), index, token) for token in best if np.isfinite(scores[token])]
        return sorted(found, key=lambda each: (-each[0], *each[1:]))[:count]

    def _final(self, beam: Beam) -> float:
        return float(beam.score / len(beam.tokens) ** self._length_penalty)

    def _finish(self, beam: Beam) -> None:
        if not self._best or self._final(beam) > self._scores[0]:
            self._best = beam
        self._scores = sorted([*self._scores, self._final(beam)], reverse=True)[: self._width]
