"""Beam search, by the rules of transformers' `generate` with its default `early_stopping`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from warmchat.cache.interface import Cache
from warmchat.cache.types import Allocation, common_prefix
from warmchat.engine.logits_processor import LogitsProcessor
from warmchat.engine.stopping import Reason, StoppingCriterion
from warmchat.sampling.params import Choice, LogitsRow, SamplingParams
from warmchat.sampling.sampler import NoChoice, logsumexp, scored

MAX_STOPS_PER_BEAM = 4  # candidates in one step that end in a stop string, each of which is slow to recognise


@dataclass(slots=True)
class Beam:
    tokens: list[int]  # of the reply
    choices: list[Choice]
    score: float  # the sum of its log-probabilities
    allocation: Allocation  # has KV for all but the last token; siblings share their parent's until `allocate`
    reason: Reason | None = None


class _Candidate(NamedTuple):
    score: float
    parent: int  # an index into the running beams
    token: int


class BeamSearch:
    """The state of one sequence's search. Tokens are streamed as soon as every beam agrees on them."""

    def __init__(
        self,
        width: int,
        length_penalty: float,
        ends_in_stop: Callable[[Sequence[int], int], bool] = lambda reply, agreed: False,
        emitted: Sequence[int] = (),
    ) -> None:
        """`ends_in_stop(reply, agreed)` says whether the last token of `reply` completes a stop string. All beams
        share its first `agreed` tokens.

        `emitted` is what the client already has of a reply that is being resumed.
        """
        self._width, self._length_penalty, self._ends_in_stop = width, length_penalty, ends_in_stop
        self._emitted = list(emitted)
        self.running: list[Beam] = []  # best first
        self._best_finished: Beam | None = None
        self._finished_scores: list[float] = []  # the best `width` of them, length penalty included, best first
        self._allocations: list[Allocation] = []

    @property
    def leader(self) -> Beam:
        """The best running beam, or the winner once the search is over."""
        if self._best_finished and not self.running:
            return self._best_finished
        return self.running[0]

    def advance(
        self,
        logits: Sequence[LogitsRow],
        allocation: Allocation,
        sampling: SamplingParams,
        criterion: StoppingCriterion,
        logits_processor: LogitsProcessor | None,
    ) -> None:
        """Take the logits of each running beam. The first call has those of the prompt, whose KV is in `allocation`."""
        if not self.running:
            self.running = [Beam([], [], 0.0, allocation)]
            self._allocations = [allocation]
        running: list[Beam] = []
        count = max(2, 1 + len(criterion.end_tokens)) * self._width  # so that `width` are left if every beam can end
        stops_left = MAX_STOPS_PER_BEAM * self._width
        for rank, (score, index, token) in enumerate(self._candidates(logits, count, logits_processor)):
            parent = self.running[index]
            reason = criterion.after(token, len(parent.tokens) + 1)
            if len(running) == self._width or (rank >= self._width and reason == "length") or not stops_left:
                break
            if rank >= self._width and reason:
                continue
            tokens = [*parent.tokens, token]
            if self._ends_in_stop(tokens, len(self._emitted)):
                reason, stops_left = "stop", stops_left - 1
            choices = [*parent.choices, scored(logits[index], token, sampling)]
            beam = Beam(tokens, choices, score, parent.allocation, reason)
            if not reason:
                running.append(beam)
            elif rank < self._width:
                self._finish(beam)
        if not running and not self._best_finished:
            raise NoChoice
        self.running = running if running and self._may_improve(running[0]) else []

    def cut_short(self) -> None:
        """End the search, as if the leader had reached the length limit."""
        self._finish(replace(self.running[0], reason="length"))
        self.running = []

    def take_agreed(self) -> list[Choice] | None:
        """The tokens that all beams share and that have not been emitted yet.

        None if the search contradicts what was emitted, as a restarted one may on a GPU, whose logits can vary.
        """
        tokens, start = self.leader.tokens, len(self._emitted)
        agreed = min(common_prefix(tokens, beam.tokens) for beam in self._live_beams())
        must_match = min(agreed, start) if self.running else start
        if common_prefix(tokens, self._emitted) < must_match:
            return None
        self._emitted += tokens[start:agreed]
        return self.leader.choices[start:agreed]

    def allocate(self, cache: Cache, prompt_length: int) -> bool:
        """Give each running beam its own allocation, with room for its last token. Return False if memory is short."""
        self._release_except(cache, [beam.allocation for beam in self._live_beams()])
        length = prompt_length + len(self.running[0].tokens)
        for index, beam in enumerate(self.running):
            if any(other.allocation is beam.allocation for other in self.running[:index]):
                forked = cache.fork(beam.allocation, length - 1)
                if not forked:
                    return False
                beam.allocation = forked
                self._allocations.append(forked)
            if not cache.grow(beam.allocation, length):
                return False
        return True

    def reset(self, cache: Cache, keep: Allocation) -> None:
        """Release every allocation but `keep`. If the search runs again, it starts from the prompt."""
        self._release_except(cache, [keep])
        self.running, self._best_finished, self._finished_scores, self._allocations = [], None, [], []

    def _live_beams(self) -> list[Beam]:
        """The beams that can still win."""
        return [*self.running, self._best_finished] if self._best_finished else self.running

    def _release_except(self, cache: Cache, kept: list[Allocation]) -> None:
        for allocation in list(self._allocations):
            if allocation not in kept:
                self._allocations.remove(allocation)
                cache.release(allocation, [])

    def _candidates(
        self, logits: Sequence[LogitsRow], count: int, logits_processor: LogitsProcessor | None
    ) -> Iterator[_Candidate]:
        """The best `count` continuations of the running beams, best first."""
        best_tokens, best_scores = [], []
        for beam, row in zip(self.running, logits, strict=True):
            logprobs = row - np.float32(logsumexp(row))
            if logits_processor:
                logprobs = logits_processor.edits(beam.tokens).apply(logprobs)
            best_tokens.append(best := np.argpartition(logprobs, -min(count, len(row)))[-count:])
            best_scores.append(logprobs[best] + np.float32(beam.score))
        tokens, scores = np.concatenate(best_tokens), np.concatenate(best_scores)
        parents = np.repeat(np.arange(len(best_tokens)), len(best_tokens[0]))
        for place in np.lexsort((tokens, parents, -scores))[:count]:
            if np.isfinite(scores[place]):
                yield _Candidate(float(scores[place]), int(parents[place]), int(tokens[place]))

    def _may_improve(self, beam: Beam) -> bool:
        """transformers' heuristic: go on until `width` finished beams all score as well as this one does now."""
        return len(self._finished_scores) < self._width or self._penalized_score(beam) > self._finished_scores[-1]

    def _penalized_score(self, beam: Beam) -> float:
        return float(beam.score / len(beam.tokens) ** self._length_penalty)

    def _finish(self, beam: Beam) -> None:
        score = self._penalized_score(beam)
        if not self._best_finished or score > self._finished_scores[0]:
            self._best_finished = beam
        self._finished_scores = sorted([*self._finished_scores, score], reverse=True)[: self._width]
