"""Guesses with a smaller model, which draws the same sampling noise as the target and keeps a warm cache of its own."""

from collections.abc import Sequence as Many
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from warmchat.cache.interface import Allocation, Cache, common_prefix
from warmchat.engine.sequence import Sequence
from warmchat.engine.speculative.draft_tokens import DraftToken, Kind
from warmchat.engine.speculative.speculator import DraftBudget
from warmchat.runners.interface import Runner, Segment
from warmchat.sampling.params import LogitsRow
from warmchat.sampling.sampler import NoChoice, choose

ANY = Kind("draft", 0.7)  # stands for a guess that has not been made yet
# By the draft model's own probability for its token, in fifths.
KINDS = [Kind(f"draft {index}", prior, ANY) for index, prior in enumerate((0.35, 0.5, 0.7, 0.82, 0.95))]


@dataclass(slots=True)
class _State:
    allocation: Allocation
    computed: list[int]  # may end in guesses that turned out wrong
    sure: int  # how many of those are known to be right

    @property
    def rope_variant(self) -> int:
        return self.allocation.cache_key.namespace

    def rewind(self, tokens: list[int]) -> None:
        self.sure += common_prefix(self.computed[self.sure :], tokens[self.sure : -1])
        del self.computed[self.sure :]


class DraftModel:
    def __init__(self, runner: Runner, cache: Cache, context: int, vocabulary: int, step_cost: float) -> None:
        """`vocabulary` is the target's. `step_cost` is the time of one of our steps, as a share of one of its."""
        self._vocabulary = vocabulary
        self._runner, self._cache, self._step_cost = runner, cache, step_cost
        self._context = min(context, cache.capacity)
        self._states: dict[Sequence, _State] = {}

    def propose(self, sequences: Many[Sequence], budget: DraftBudget) -> None:
        self._cache.poll()
        cost = self._step_cost / max(1, len(sequences))
        chances = {
            sequence: 1.0
            for sequence in sequences[: self._runner.step_tokens // 2]
            if budget.is_worth(sequence.draft.acceptance.chance(ANY), 0, cost)
            and self._open(sequence, budget.most[sequence])
        }
        while chances:
            for sequence, row in self._step(list(chances)):
                sequence.draft.tokens.append(guess := self._guess(sequence, row))
                chances[sequence] *= guess.chance
            chances = {
                sequence: chance
                for sequence, chance in chances.items()
                if 0 < len(sequence.draft.tokens) < budget.most[sequence]
                and self._runner.rope_variant(len(sequence.tokens) + len(sequence.draft.tokens))
                == self._states[sequence].rope_variant
                and budget.is_worth(chance * sequence.draft.acceptance.chance(ANY), len(sequence.draft.tokens), cost)
            }

    def end(self, sequence: Sequence) -> None:
        if state := self._states.pop(sequence, None):
            state.rewind(sequence.tokens)
            self._cache.release(state.allocation, state.computed)

    def forget(self, session: str) -> None:
        self._cache.forget(session)

    def close(self) -> None:
        self._cache.close()
        self._runner.close()

    def _open(self, sequence: Sequence, guesses: int) -> bool:
        """Make room for the sequence and its guesses, if there is any."""
        tokens, state = sequence.tokens, self._states.get(sequence)
        if (
            sequence.request.placeholders  # those embeddings are the target's
            or len(tokens) + guesses > self._context
            or max(tokens[state.sure if state else 0 :]) >= self._runner.vocabulary
        ):
            return False
        rope_variant = self._runner.rope_variant(len(tokens))  # the draft model's own, which need not be the target's
        if state and state.rope_variant != rope_variant:
            self.end(sequence)
            state = None
        if not state and (
            allocation := self._cache.acquire(tokens, replace(sequence.cache_key, namespace=rope_variant))
        ):
            state = self._states[sequence] = _State(allocation, tokens[: allocation.reused], allocation.reused)
        if state:
            state.rewind(tokens)
        return state is not None and self._cache.grow(state.allocation, len(tokens) + guesses)

    def _step(self, sequences: list[Sequence]) -> list[tuple[Sequence, LogitsRow]]:
        """A sequence that is far behind catches up over several of the target's steps, and has no guess till then."""
        batch, answered = [], []
        spare = min(self._runner.shared_step_tokens, self._runner.step_tokens - len(sequences))
        for sequence in sequences:
            state = self._states[sequence]
            start = len(state.computed)
            pending = [sequence.draft.tokens[-1].token] if sequence.draft.tokens else sequence.tokens[start:]
            taken = pending[: 1 + spare]
            spare -= len(taken) - 1
            batch.append(Segment(taken, start, state.allocation.pages, int(taken == pending), state.rope_variant))
            answered += [sequence] * (taken == pending)
        rows = self._runner.submit(batch).collect()
        for sequence, segment in zip(sequences, batch, strict=True):
            self._states[sequence].computed += segment.tokens
        return list(zip(answered, rows, strict=True))

    def _guess(self, sequence: Sequence, row: LogitsRow) -> DraftToken:
        row = row[: self._vocabulary]
        sampling = replace(sequence.request.sampling, logprobs=None, logits=False)
        if sequence.request.logits_processor:
            reply = sequence.reply + [guess.token for guess in sequence.draft.tokens]
            padded = np.pad(row, (0, self._vocabulary - len(row)), constant_values=-np.inf)
            with suppress(NoChoice):  # as after a guess that ends the reply
                steered = sequence.request.logits_processor.apply(padded, reply)[: len(row)]
                row = steered if np.isfinite(steered.max()) else row
        token = choose(row, sampling, sequence.generated + len(sequence.draft.tokens)).token
        probability = 1 / float(np.exp(np.minimum(row - row[token], 30)).sum())
        kind = KINDS[min(int(probability * len(KINDS)), len(KINDS) - 1)]
        return DraftToken(token, kind, sequence.draft.acceptance.chance(kind))
