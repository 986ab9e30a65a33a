"""Drafts with a smaller model, which draws the same sampling noise as the target and keeps a warm cache of its own."""

from dataclasses import dataclass, field, replace

from warmchat.cache.interface import Cache
from warmchat.cache.types import Allocation, CacheKey, common_prefix
from warmchat.engine.costs import TokenCost
from warmchat.engine.prefetch import Prefetch, Prefetcher
from warmchat.engine.sequence import Sequence
from warmchat.engine.speculative.budget import DraftBudget
from warmchat.engine.speculative.drafter import Draft, Drafter
from warmchat.engine.speculative.translation import SameTokens, Translation
from warmchat.runners.interface import Runner, Segment
from warmchat.sampling.params import LogitsRow, NoiseKeys

READ_AHEAD_TOKENS = 16  # in one step, for which a request that comes must wait


@dataclass(slots=True)
class _DraftKV:
    """One sequence's KV in the draft model's cache."""

    allocation: Allocation
    computed: list[int]  # may end in pieces that the reply then went without
    tokens: list[int] = field(default_factory=list)  # the draft model's, up to the reply's end

    def rewind(self, tokens: list[int]) -> bool:
        """Cut back to the prefix shared with `tokens`, short of their last one, whose logits are needed.

        Returns False if it cannot go on from there: the cache shares those pages, or no recurrent state was kept.
        """
        del self.computed[common_prefix(self.computed, tokens[:-1]) :]
        states, length = self.allocation.states, len(self.computed)
        return length >= self.allocation.reused and (not states or length in states)


class DraftModel(Drafter[_DraftKV]):
    def __init__(
        self,
        runner: Runner,
        cache: Cache,
        context: int,
        vocabulary: int | None,
        step_cost: float,
        noise_keys: NoiseKeys | None = None,
    ) -> None:
        super().__init__(vocabulary, step_cost, noise_keys)
        self._runner, self._cache = runner, cache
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
        super().propose(sequences[: self._runner.step_tokens // 2], budget)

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
        return own if self._vocabulary else replace(own, shared_length=0, boundaries=(), exact_boundaries=())

    def _has_room(self, draft: Draft[_DraftKV]) -> bool:
        kv = draft.state
        return self._runner.rope_variant(len(kv.tokens) + len(draft.pieces)) == kv.allocation.cache_key.namespace

    def _begin(self, sequence: Sequence, budget: DraftBudget) -> Draft[_DraftKV] | None:
        """Make room for the sequence and its longest draft."""
        if sequence not in self._kv and budget.batch_tokens > budget.decoding:
            return None  # reading its prompt would delay the first tokens of the prompts in this batch
        request, length = sequence.request, budget.max_tokens[sequence]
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
        kv.tokens, kv.allocation.rewinds_to = tokens, len(tokens)
        has_room = self._cache.grow(kv.allocation, len(tokens) + length)
        return Draft(sequence, translation, kv) if has_room else None

    def _step(self, drafts: list[Draft[_DraftKV]]) -> list[tuple[Draft[_DraftKV], LogitsRow]]:
        """One forward pass. A sequence that is far behind gets no logits: it catches up over several target steps."""
        batch, caught_up = [], []
        prefill_budget = min(self._runner.shared_step_tokens, self._runner.step_tokens - len(drafts))
        for draft in drafts:
            allocation, start = draft.state.allocation, len(draft.state.computed)
            pending = draft.pieces[-1:] or draft.state.tokens[start:]
            tokens = pending[: 1 + prefill_budget]
            prefill_budget -= len(tokens) - 1
            is_caught_up = len(tokens) == len(pending)
            states = self._cache.plan_states(allocation, draft.state.tokens, range(start, start + len(tokens)))
            variant = allocation.cache_key.namespace
            batch.append(Segment(tokens, start, allocation.pages, int(is_caught_up), variant, states=states))
            if is_caught_up:
                caught_up.append(draft)
        logits = self._runner.submit(batch).collect()
        for draft, segment in zip(drafts, batch, strict=True):
            draft.state.computed += segment.tokens
        return list(zip(caught_up, logits, strict=True))
