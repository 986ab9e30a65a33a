"""Drafts with a smaller model, which draws the same sampling noise as the target and keeps a warm cache of its own."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from warmchat.cache.interface import Cache
from warmchat.cache.types import Allocation, common_prefix
from warmchat.engine.sequence import Sequence
from warmchat.engine.speculative.draft_tokens import DraftKind, DraftToken
from warmchat.engine.speculative.speculator import DraftBudget
from warmchat.runners.interface import Runner, Segment
from warmchat.sampling.params import LogitsRow
from warmchat.sampling.sampler import NoChoice, choose

ANY = DraftKind("draft", 0.7)  # all of the kinds below: the estimate for a token that has not been drafted yet
# By the draft model's own probability for its token, in fifths.
KINDS = [DraftKind(f"draft {index}", prior, ANY) for index, prior in enumerate((0.35, 0.5, 0.7, 0.82, 0.95))]


@dataclass(slots=True)
class _DraftKV:
    """One sequence's KV in the draft model's cache."""

    allocation: Allocation
    computed: list[int]  # may end in draft tokens that were then rejected
    verified: int  # how many of those are known to be the sequence's own

    @property
    def rope_variant(self) -> int:
        return self.allocation.cache_key.namespace

    @property
    def lacks_state(self) -> bool:
        """Whether it has recurrent layers, and their state was not kept where it has been cut back to."""
        return bool(self.allocation.states) and len(self.computed) not in self.allocation.states

    def rewind(self, tokens: list[int]) -> None:
        """Cut back to the prefix shared with `tokens`, short of their last one, whose logits are needed."""
        self.verified += common_prefix(self.computed[self.verified :], tokens[self.verified : -1])
        del self.computed[self.verified :]


class DraftModel:
    def __init__(self, runner: Runner, cache: Cache, context: int, vocabulary: int, step_cost: float) -> None:
        """`vocabulary` is the target's. `step_cost` is the time of a draft step over that of a target step."""
        self._vocabulary = vocabulary
        self._runner, self._cache, self._step_cost = runner, cache, step_cost
        self._context = min(context, cache.capacity)
        self._kv: dict[Sequence, _DraftKV] = {}

    def propose(self, sequences: list[Sequence], budget: DraftBudget) -> None:
        self._cache.poll()
        cost = self._step_cost / max(1, len(sequences))
        chances = {}  # for each sequence that is still drafting: that its whole draft is accepted
        for sequence in sequences[: self._runner.step_tokens // 2]:
            is_worthwhile = budget.is_worthwhile(sequence.draft.acceptance.chance(ANY), 0, cost)
            if is_worthwhile and self._allocate(sequence, budget.max_tokens[sequence]):
                chances[sequence] = 1.0
        while chances:
            for sequence, logits in self._step(list(chances)):
                draft_token = self._sample(sequence, logits)
                sequence.draft.tokens.append(draft_token)
                chances[sequence] *= draft_token.chance
            chances = {
                sequence: chance
                for sequence, chance in chances.items()
                if self._should_continue(sequence, chance, budget, cost)
            }

    def end(self, sequence: Sequence) -> None:
        if kv := self._kv.pop(sequence, None):
            kv.rewind(sequence.tokens)
            self._cache.release(kv.allocation, kv.computed)

    def forget(self, session: str) -> None:
        self._cache.forget(session)

    def close(self) -> None:
        # After a failure the engine goes on without it, and no deletion would reach these tokens.
        self._kv.clear()
        self._cache.clear()
        self._cache.close()
        self._runner.close()

    def _should_continue(self, sequence: Sequence, chance: float, budget: DraftBudget, cost: float) -> bool:
        count = len(sequence.draft.tokens)
        if count == 0 or count >= budget.max_tokens[sequence]:  # with none, it is still catching up
            return False
        if self._runner.rope_variant(len(sequence.tokens) + count) != self._kv[sequence].rope_variant:
            return False
        return budget.is_worthwhile(chance * sequence.draft.acceptance.chance(ANY), count, cost)

    def _allocate(self, sequence: Sequence, draft_length: int) -> bool:
        """Make room for the sequence and its draft. Return False if the draft model cannot take it."""
        tokens, kv = sequence.tokens, self._kv.get(sequence)
        if sequence.request.placeholders:  # those embeddings fit only the target
            return False
        if len(tokens) + draft_length > self._context:
            return False
        if max(tokens[kv.verified if kv else 0 :]) >= self._runner.vocabulary:
            return False
        rope_variant = self._runner.rope_variant(len(tokens))  # the draft model's own, which need not be the target's
        if kv:
            kv.rewind(tokens)
        if kv and (kv.rope_variant != rope_variant or kv.lacks_state):
            self.end(sequence)
            kv = None
        if kv is None:
            allocation = self._cache.acquire(tokens, replace(sequence.cache_key, namespace=rope_variant))
            if allocation is None:
                return False
            kv = self._kv[sequence] = _DraftKV(allocation, tokens[: allocation.reused], allocation.reused)
        kv.allocation.rewinds_to = len(tokens)
        return self._cache.grow(kv.allocation, len(tokens) + draft_length)

    def _step(self, sequences: list[Sequence]) -> list[tuple[Sequence, LogitsRow]]:
        """One forward pass. A sequence that is far behind gets no logits: it catches up over several target steps."""
        batch, caught_up = [], []
        prefill_budget = min(self._runner.shared_step_tokens, self._runner.step_tokens - len(sequences))
        for sequence in sequences:
            kv, drafted = self._kv[sequence], sequence.draft.tokens
            start = len(kv.computed)
            pending = [drafted[-1].token] if drafted else sequence.tokens[start:]
            tokens = pending[: 1 + prefill_budget]
            prefill_budget -= len(tokens) - 1
            is_caught_up = len(tokens) == len(pending)
            states = self._cache.plan_states(kv.allocation, sequence.tokens, range(start, start + len(tokens)))
            batch.append(Segment(tokens, start, kv.allocation.pages, int(is_caught_up), kv.rope_variant, states=states))
            if is_caught_up:
                caught_up.append(sequence)
        logits = self._runner.submit(batch).collect()
        for sequence, segment in zip(sequences, batch, strict=True):
            self._kv[sequence].computed += segment.tokens
        return list(zip(caught_up, logits, strict=True))

    def _sample(self, sequence: Sequence, logits: LogitsRow) -> DraftToken:
        request, draft = sequence.request, sequence.draft
        logits = logits[: self._vocabulary]
        if request.logits_processor:
            reply = sequence.reply + [each.token for each in draft.tokens]
            padded = np.pad(logits, (0, self._vocabulary - len(logits)), constant_values=-np.inf)
            with suppress(NoChoice):  # as after a draft token that ends the reply
                processed = request.logits_processor.edits(reply).apply(padded)[: len(logits)]
                if np.isfinite(processed.max()):
                    logits = processed
        sampling = replace(request.sampling, logprobs=None, logits=False)
        token = choose(logits, sampling, sequence.generated + len(draft.tokens)).token
        probability = 1 / float(np.exp(np.minimum(logits - logits[token], 30)).sum())  # capped against overflow
        kind = KINDS[min(int(probability * len(KINDS)), len(KINDS) - 1)]
        return DraftToken(token, kind, draft.acceptance.chance(kind))
