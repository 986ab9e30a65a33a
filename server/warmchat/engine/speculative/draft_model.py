"""Drafts with a smaller model, which draws the same sampling noise as the target and keeps a warm cache of its own.

Its tokenizer may differ from the target's, so its own tokens are called pieces here.
"""

import bisect
import itertools
import math
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from warmchat.cache.interface import Cache
from warmchat.cache.types import Allocation, CacheKey, common_prefix
from warmchat.engine.costs import TokenCost
from warmchat.engine.prefetch import Prefetch, Prefetcher
from warmchat.engine.sequence import Sequence
from warmchat.engine.speculative.budget import DraftBudget
from warmchat.engine.speculative.draft_tokens import DraftKind, DraftToken
from warmchat.engine.speculative.translation import SameTokens, Translation
from warmchat.runners.interface import Runner, Segment
from warmchat.sampling.gumbel import gumbel_two_best
from warmchat.sampling.params import LogitsRow, NoiseKeys
from warmchat.sampling.sampler import NoChoice

ANY = DraftKind("draft", 0.68, weight=4)  # all of the kinds below: the estimate for a token that is not yet drafted
# By the margin with which the draft model's choice beat its second one, noise included, in units of its logits.
# The priors are how often SmolLM3-3B then chose as SmolLM2-135M did, in open chat at a temperature of 0.7.
MARGINS, PRIORS = (0.75, 1.5, 2.5, 4.0), (0.36, 0.54, 0.69, 0.84, 0.96)
KINDS = [DraftKind(f"draft {index}", prior, ANY, weight=8) for index, prior in enumerate(PRIORS)]
# How often it chose the second one instead. At wider margins, that is too rare to be worth a leaf.
SECOND_KINDS = [DraftKind(f"second {index}", prior, weight=16) for index, prior in enumerate((0.24, 0.18, 0.13))]
SURE = 0.7  # another proposer's draft is kept if its first token is this likely
EACH_SEQUENCE = 0.25  # what a further sequence adds to a draft step, mostly on the host
READ_AHEAD_TOKENS = 16  # in one step, for which a request that comes must wait


@dataclass(slots=True)
class _DraftKV:
    """One sequence's KV in the draft model's cache."""

    allocation: Allocation
    computed: list[int]  # may end in pieces that the reply then went without

    def rewind(self, tokens: list[int]) -> bool:
        """Cut back to the prefix shared with `tokens`, short of their last one, whose logits are needed.

        Returns False if it cannot go on from there: the cache shares those pages, or no recurrent state was kept.
        """
        del self.computed[common_prefix(self.computed, tokens[:-1]) :]
        states, length = self.allocation.states, len(self.computed)
        return length >= self.allocation.reused and (not states or length in states)


@dataclass(slots=True, eq=False)
class _Draft:
    """One sequence's draft while it is being written."""

    sequence: Sequence
    translation: Translation
    kv: _DraftKV
    tokens: list[int]  # the draft model's, up to the reply's end
    pieces: list[int] = field(default_factory=list)
    margins: list[float] = field(default_factory=list)  # of each piece
    proposed: list[DraftToken] = field(default_factory=list)
    has_ended: bool = False


class DraftModel:
    def __init__(
        self,
        runner: Runner,
        cache: Cache,
        context: int,
        vocabulary: int | None,
        step_cost: float,
        noise_keys: NoiseKeys | None = None,
    ) -> None:
        """`vocabulary` is the target's size if both have one tokenizer. Otherwise each request needs a `translation`.

        `step_cost` is the time of a draft step over that of a target step.
        """
        self._vocabulary, self._noise_keys = vocabulary, noise_keys
        self._runner, self._cache, self._step_cost = runner, cache, step_cost
        self._context = min(context, cache.capacity)
        self._kv: dict[Sequence, _DraftKV] = {}
        self._prefetcher = Prefetcher(runner, cache, TokenCost(), lambda _: None)
        self._prefetcher.idle_tokens = READ_AHEAD_TOKENS

    @property
    def is_reading_ahead(self) -> bool:
        return bool(self._prefetcher.prefetches)

    def prefetch(self, translation: Translation, cache_key: CacheKey) -> None:
        if (tokens := translation.to_draft_model([])) and len(tokens) < self._context:
            self._prefetcher.add(Prefetch(tokens, self._own_key(cache_key, tokens)))

    def read_ahead(self) -> None:
        """Run one short step of the prefetches."""
        self._cache.poll()
        if chunks := self._prefetcher.schedule(0, self._runner.step_tokens):
            self._runner.submit([chunk.segment for chunk in chunks]).collect()
            for chunk in chunks:
                self._prefetcher.finish(chunk, [])

    def set_attached(self, session: str, attached: bool) -> None:
        if not attached:
            self._prefetcher.drop(session)
        self._cache.set_attached(session, attached)

    def propose(self, sequences: list[Sequence], budget: DraftBudget) -> None:
        self._cache.poll()
        wanted = [each for each in sequences[: self._runner.step_tokens // 2] if self._can_improve(each, budget)]
        drafts = writing = [draft for each in wanted if (draft := self._begin(each, budget.max_tokens[each]))]
        while writing:
            for draft, logits in self._step(writing):
                self._extend(draft, logits)
            writing = [draft for draft in writing if self._should_continue(draft, budget)]
        for draft in drafts:
            state = draft.sequence.draft
            if draft.pieces and not draft.proposed:
                state.acceptance.record(ANY, is_match=False)
            elif draft.proposed and (not state.tokens or _expected(draft.proposed) > _expected(state.tokens)):
                state.tokens = draft.proposed[: budget.max_tokens[draft.sequence]]

    def end(self, sequence: Sequence) -> None:
        if kv := self._kv.pop(sequence, None):
            self._cache.release(kv.allocation, kv.computed)

    def forget(self, session: str) -> None:
        self._prefetcher.drop(session)
        self._cache.forget(session)

    def close(self) -> None:
        # After a failure the engine goes on without it, and no deletion would reach these tokens.
        self._kv.clear()
        self._prefetcher.prefetches.clear()
        self._cache.clear()
        self._cache.close()
        self._runner.close()

    def _own_key(self, cache_key: CacheKey, tokens: list[int]) -> CacheKey:
        own = replace(cache_key, namespace=self._runner.rope_variant(len(tokens)))
        return own if self._vocabulary else replace(own, shared_length=0, boundaries=())

    def _proposing_cost(self, budget: DraftBudget) -> float:
        return self._step_cost * (1 + EACH_SEQUENCE * (budget.decoding - 1))

    def _can_improve(self, sequence: Sequence, budget: DraftBudget) -> bool:
        """Whether it is worth a step, beside what an earlier proposer has found."""
        if sequence not in self._kv and budget.batch_tokens > budget.decoding:
            return False  # reading its prompt would delay the first tokens of the prompts in this batch
        chance, found = sequence.draft.acceptance.chance(ANY), sequence.draft.tokens
        if found and found[0].chance >= min(SURE, chance):
            return False
        return budget.is_worthwhile(sequence, [], chance, self._proposing_cost(budget))

    def _should_continue(self, draft: _Draft, budget: DraftBudget) -> bool:
        sequence, count = draft.sequence, len(draft.pieces)
        if not count or draft.has_ended or count >= budget.max_tokens[sequence]:  # with none, it is still catching up
            return False
        if self._runner.rope_variant(len(draft.tokens) + count) != draft.kv.allocation.cache_key.namespace:
            return False
        # A piece that has not added a token of the target's has cost as much as one that has.
        chance = sequence.draft.acceptance.chance(ANY) ** (1 + max(0, count - len(draft.proposed)))
        return budget.is_worthwhile(sequence, draft.proposed, chance, self._proposing_cost(budget))

    def _begin(self, sequence: Sequence, length: int) -> _Draft | None:
        """Make room for the sequence and `length` pieces. None if the draft model cannot take it."""
        request = sequence.request
        translation = request.translation
        if self._vocabulary and not request.placeholders:  # those embeddings fit only the target
            translation = SameTokens(request.prompt)
        if not (translation and (tokens := translation.to_draft_model(sequence.reply))):
            return None
        if len(tokens) + length > self._context or max(tokens) >= self._runner.vocabulary:
            return None
        cache_key, kv = self._own_key(sequence.cache_key, tokens), self._kv.get(sequence)
        if not (kv and kv.rewind(tokens) and kv.allocation.cache_key.namespace == cache_key.namespace):
            self.end(sequence)
            self._prefetcher.drop(request.session)
            if (allocation := self._cache.acquire(tokens, cache_key)) is None:
                return None
            kv = self._kv[sequence] = _DraftKV(allocation, tokens[: allocation.reused])
        kv.allocation.rewinds_to = len(tokens)
        has_room = self._cache.grow(kv.allocation, len(tokens) + length)
        return _Draft(sequence, translation, kv, tokens) if has_room else None

    def _step(self, drafts: list[_Draft]) -> list[tuple[_Draft, LogitsRow]]:
        """One forward pass. A sequence that is far behind gets no logits: it catches up over several target steps."""
        batch, caught_up = [], []
        prefill_budget = min(self._runner.shared_step_tokens, self._runner.step_tokens - len(drafts))
        for draft in drafts:
            allocation, start = draft.kv.allocation, len(draft.kv.computed)
            pending = draft.pieces[-1:] or draft.tokens[start:]
            tokens = pending[: 1 + prefill_budget]
            prefill_budget -= len(tokens) - 1
            is_caught_up = len(tokens) == len(pending)
            states = self._cache.plan_states(allocation, draft.tokens, range(start, start + len(tokens)))
            variant = allocation.cache_key.namespace
            batch.append(Segment(tokens, start, allocation.pages, int(is_caught_up), variant, states=states))
            if is_caught_up:
                caught_up.append(draft)
        logits = self._runner.submit(batch).collect()
        for draft, segment in zip(drafts, batch, strict=True):
            draft.kv.computed += segment.tokens
        return list(zip(caught_up, logits, strict=True))

    def _extend(self, draft: _Draft, logits: LogitsRow) -> None:
        """Choose the next piece, with the noise that the target will draw for its next token."""
        sequence, sampling = draft.sequence, draft.sequence.request.sampling
        if self._vocabulary:
            logits = self._processed(draft, logits[: self._vocabulary], self._vocabulary)
        position = sequence.generated + len(draft.proposed)
        keys = sampling.noise_keys if self._vocabulary else self._noise_keys
        piece, second, margin = gumbel_two_best(logits, float(sampling.temperature), sampling.seed, position, keys)
        draft.pieces.append(piece)
        draft.margins.append(margin)
        if (guesses := draft.translation.to_target(draft.pieces)) is None:
            draft.has_ended = True
            return
        chance, proposed = sequence.draft.acceptance.chance, []
        for guess, earlier in itertools.zip_longest(guesses, draft.proposed[: len(guesses)]):
            kind = KINDS[bisect.bisect(MARGINS, min(draft.margins[i] for i in guess.pieces))]
            proposed.append(DraftToken(guess.token, kind, chance(kind), earlier and earlier.second))
        draft.proposed = proposed
        if (rank := bisect.bisect(MARGINS, margin)) < len(SECOND_KINDS):
            _add_second(draft, second, SECOND_KINDS[rank])

    def _processed(self, draft: _Draft, logits: LogitsRow, vocabulary: int) -> LogitsRow:
        """With the target's own tokens, the request's penalties and grammar can guide the draft model too."""
        if processor := draft.sequence.request.logits_processor:
            padded = np.pad(logits, (0, vocabulary - len(logits)), constant_values=-np.inf)
            with suppress(NoChoice):  # as after a draft token that ends the reply
                processed = processor.edits(draft.sequence.reply + draft.pieces).apply(padded)[: len(logits)]
                if np.isfinite(processed.max()):
                    return processed
        return logits


def _add_second(draft: _Draft, piece: int, kind: DraftKind) -> None:
    """Offer the first token that would differ with this last piece as a second choice."""
    others = draft.translation.to_target([*draft.pieces[:-1], piece]) or []
    for index, (own, other) in enumerate(zip(draft.proposed, others, strict=False)):
        if own.token != other.token:
            chance = draft.sequence.draft.acceptance.chance(kind)
            draft.proposed[index] = own._replace(second=DraftToken(other.token, kind, chance))
            return


def _expected(tokens: list[DraftToken]) -> float:
    """How many of them will be accepted, on average."""
    return sum(math.prod(each.chance for each in tokens[: end + 1]) for end in range(len(tokens)))
