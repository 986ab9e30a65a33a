"""Decides which tokens go in the next step, and which sequences hold KV memory. It holds no tensors."""

from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from warmchat.cache.interface import Cache
from warmchat.cache.types import Allocation
from warmchat.engine.placeholders import WakeWhenDone
from warmchat.engine.prefill_order import PrefillOrder
from warmchat.engine.sequence import Sequence, Status
from warmchat.engine.shared_prefill import SharedPrefills
from warmchat.engine.spans import acquire_whole_spans
from warmchat.runners.interface import MOST_SPAN_TOKENS

DEFAULT_MAX_RUNNING = 64
BUDGET_RECOVERY_STEPS = 200  # after running out of memory, the token budget doubles each time this many steps succeed
MAX_SCORED_TOKENS = 128  # prompt tokens scored in one step, which bounds the memory of their logits

Plan = list[tuple[Sequence, int]]  # each sequence's tokens in the batch; a beam search has one for each beam


def token_count(plan: Plan) -> int:
    return sum(count for _, count in plan)


class Scheduler:
    """Continuous batching with chunked prefill and preemption, shared fairly among owners."""

    def __init__(
        self,
        cache: Cache,
        step_tokens: int,
        shared_step_tokens: int,
        rope_variant: Callable[[int], int],
        wake_when_done: WakeWhenDone,
        max_running: int = DEFAULT_MAX_RUNNING,
    ) -> None:
        """`step_tokens`, `shared_step_tokens` and `rope_variant` are the runner's."""
        self._cache, self._rope_variant, self._wake_when_done = cache, rope_variant, wake_when_done
        self.token_budget = step_tokens  # for one step; lower for a while after running out of memory
        self._max_token_budget = step_tokens
        self._shared_step_tokens = shared_step_tokens
        self._successful_steps = 0
        self._max_running = min(max_running, step_tokens // 2)
        self.running: list[Sequence] = []  # in order of admission
        self.restoring: dict[Sequence, list[Future[Any]]] = {}  # out of the queues, so that they block nobody
        self._waiting: dict[bytes, deque[Sequence]] = {}  # by owner, the least recently admitted first
        self._unschedulable: list[Sequence] = []
        self._shared = SharedPrefills(cache)
        self._prefill_order = PrefillOrder(self._shared.tokens_to_first_reply)

    @property
    def waiting(self) -> list[Sequence]:
        return [sequence for queue in self._waiting.values() for sequence in queue]

    @property
    def sequences(self) -> list[Sequence]:
        return [*self.running, *self.restoring, *self.waiting]

    @property
    def waiting_or_restoring(self) -> int:
        return len(self.restoring) + sum(map(len, self._waiting.values()))

    def add(self, sequence: Sequence, disk_lookup: Future[None] | None = None) -> None:
        """The sequence joins its owner's queue once `disk_lookup` is done."""
        if disk_lookup and not disk_lookup.done():
            self._set_restoring(sequence, [disk_lookup])
        else:
            sequence.status = Status.WAITING
            self._waiting.setdefault(sequence.request.owner, deque()).append(sequence)

    def finish(self, sequence: Sequence) -> None:
        """Remove the sequence for good. Its KV stays cached."""
        self._remove(sequence)
        sequence.status = Status.FINISHED

    def clear(self) -> list[Sequence]:
        """Drop all KV on the device, and finish and return all sequences."""
        sequences = self.sequences
        self.running, self.restoring, self._waiting, self._unschedulable = [], {}, {}, []
        self._cache.clear()
        for sequence in sequences:
            sequence.status, sequence.allocation = Status.FINISHED, None
        self._shared.clear()
        return sequences

    def schedule(self, max_prefill_tokens: int | None = None) -> Plan:
        """Decodes go first, and prefills get the rest of the token budget."""
        self._queue_restored()
        self._cache.poll()
        out_of_pages = [sequence for sequence in list(self.running) if not self._make_room(sequence)]
        self._shared.end_waits()
        while self._waiting and not out_of_pages and self._admit_next():
            pass
        ready = [each for each in self.running if each.request.listener.has_room() and each not in out_of_pages]
        if isolated := [sequence for sequence in ready if sequence.run_alone]:
            ready = isolated[:1]
        plan = self._schedule_decodes([sequence for sequence in ready if sequence.pending == 1])
        self._schedule_prefills([sequence for sequence in ready if sequence.pending > 1], plan, max_prefill_tokens)
        return plan

    def take_unschedulable(self) -> list[Sequence]:
        """The running sequences that `schedule` found can never run again. The caller must finish them."""
        sequences, self._unschedulable = self._unschedulable, []
        return sequences

    def allocate_drafts(self, decoding: list[Sequence]) -> int:
        """Find pages for the scheduled draft tokens, unschedule those that get none, and return how many are left."""
        for sequence in decoding:
            assert sequence.allocation
            length = len(sequence.tokens) + len(sequence.draft.in_batch)
            if not self._cache.grow(sequence.allocation, length):
                sequence.draft.unschedule()
        return sum(len(sequence.draft.in_batch) for sequence in decoding)

    def has_more_for(self, plan: Plan) -> bool:
        """Whether `schedule` would add to this plan of its own. What it left waiting must wait for a reply to end."""
        if any(all(future.done() for future in futures) for futures in self.restoring.values()):
            return True
        if len(plan) == len(self.running):
            return False
        planned = {sequence for sequence, _ in plan}
        return any(each not in planned and each.request.listener.has_room() for each in self.running)

    def allocate_next_decode(self, sequence: Sequence) -> bool:
        """Make room for one more decode after the one in flight. Return False if it needs `schedule` first."""
        if sequence.status is not Status.RUNNING or sequence.run_alone:
            return False
        assert sequence.allocation
        request, length = sequence.request, len(sequence.tokens) + 1
        return (
            not request.criterion.interrupted
            and sequence.generated + 2 <= request.criterion.max_tokens
            and request.listener.has_room()
            and self._rope_variant(length) == sequence.rope_variant
            and self._cache.grow(sequence.allocation, length)
        )

    def retry_smaller(self, batch_tokens: int, sequences: list[Sequence]) -> None:
        """A step of `batch_tokens` ran out of memory. Halve the budget, and requeue its sequences with their KV."""
        self.token_budget = max(1, min(batch_tokens, self.token_budget) // 2)  # a span may exceed the budget
        self._successful_steps = 0
        for sequence in reversed(sequences):
            sequence.draft.clear()
            self._requeue(sequence)

    def record_success(self) -> None:
        self._successful_steps += 1
        if self._successful_steps % BUDGET_RECOVERY_STEPS == 0:
            self.token_budget = min(self._max_token_budget, 2 * self.token_budget)

    # Filling the batch.

    def _schedule_decodes(self, sequences: list[Sequence]) -> Plan:
        """Beam searches go last. One that is wider than the whole budget runs only if the step has nothing else."""
        plan: Plan = []
        budget = self.token_budget
        for sequence in sorted(sequences, key=lambda each: each.beam_count):
            if not self._ready_tokens(sequence, 1, 1):
                continue
            count = max(1, sequence.beam_count)
            if count <= budget or not plan:
                plan.append((sequence, count))
                budget -= count
        return plan

    def _schedule_prefills(self, sequences: list[Sequence], plan: Plan, max_tokens: int | None) -> None:
        """Append prefill chunks to `plan`."""
        budget, scoring_budget = self.token_budget, MAX_SCORED_TOKENS
        if plan:
            budget = max(0, min(self._shared_step_tokens, budget - token_count(plan)))
        budget = min(budget, max_tokens or budget)
        for sequence in self._prefill_order.for_next_step(sequences):
            count = min(sequence.pending, budget)
            if count < sequence.pending and plan:
                # Other sequences get a token from this step, so keep it short, and end it with this chunk.
                count = min(count, self._shared_step_tokens)
                budget = count
            if sequence.scoring:
                count = min(count, scoring_budget, sequence.request.max_scored_tokens or count)
            count = self._ready_tokens(sequence, count, MOST_SPAN_TOKENS - token_count(plan))
            if count:
                plan.append((sequence, count))
                budget = max(0, budget - count)
                if sequence.scoring:
                    scoring_budget = max(0, scoring_budget - count)

    def _ready_tokens(self, sequence: Sequence, count: int, longest_span: int) -> int:
        """How many of its next `count` tokens can run: those before any placeholder that still lacks its embedding.

        A span is never cut, so one that begins here runs whole, even if it is longer than `count`.
        """
        placeholders = sequence.request.placeholders
        if not placeholders:
            return count
        count = placeholders.chunk_length(sequence.computed, count, longest_span)
        count = placeholders.ready(sequence.computed, count, self._wake_when_done)
        if placeholders.failure:
            self._unschedulable.append(sequence)
            return 0
        return count

    # KV memory: growth, admission and preemption.

    def _make_room(self, sequence: Sequence) -> bool:
        """Grow its allocation, preempting sequences (itself, perhaps) as needed.

        Return False if it is still running but lacks the pages for this step.
        """
        if sequence.status is Status.RUNNING and sequence.rope_variant != self._rope_variant(len(sequence.tokens)):
            self._requeue(sequence)  # it is admitted again under its new RoPE variant, and prefilled from the start
        while sequence.status is Status.RUNNING and not self._grow(sequence):
            if self._cache.is_restoring:  # the pages that a restore holds will soon be evictable
                return False
            if sequence.beam_count and self.running == [sequence]:
                self._unschedulable.append(sequence)
                return False
            self._requeue(self._preemption_victim())
        return True

    def _grow(self, sequence: Sequence) -> bool:
        if sequence.search and sequence.beam_count:
            return sequence.search.allocate(self._cache, sequence.prompt_length)
        assert sequence.allocation
        return self._cache.grow(sequence.allocation, len(sequence.tokens))

    def _admit_next(self) -> bool:
        """Admit the next sequence, make it wait for its KV, or preempt for it. Return False if none can be done."""
        shares = self._running_by_owner()
        sequence = self._next_waiting(shares)
        if sequence is None:
            return False
        sequence.rope_variant = self._rope_variant(len(sequence.tokens))
        if len(self.running) < self._max_running:
            if self._shared.follow(sequence, self.running):
                sequence.restore_started = False
                return True
            reusable = sequence.tokens[: sequence.scoring.position] if sequence.scoring else sequence.tokens
            # Also after a restore, as the sequences that were admitted since may have evicted some of its pages.
            loads = self._cache.restore(reusable, sequence.cache_key)
            if loads and not (sequence.restore_started and all(load.done() for load in loads)):
                self._remove(sequence)
                sequence.restore_started = True
                self._set_restoring(sequence, loads)
                return True
            placeholders, length = sequence.request.placeholders, len(sequence.tokens)
            allocation = acquire_whole_spans(self._cache, reusable, sequence.cache_key, placeholders, length)
            sequence.restore_started = False
            if allocation:
                self._set_running(sequence, allocation)
                return True
        return self._preempt_for(sequence, shares)

    def _next_waiting(self, shares: Counter[bytes]) -> Sequence | None:
        """The first in line of the owner with the fewest running, passing over followers and back-pressured ones."""
        candidates = []
        for queue in self._waiting.values():
            ready = (each for each in queue if each.request.listener.has_room() and not self._shared.is_waiting(each))
            if first := next(ready, None):
                candidates.append(first)
        # A sequence whose pages have just been loaded goes first, or the next one's loads would evict them.
        restored = [sequence for sequence in candidates if sequence.restore_started]
        return min(restored or candidates, key=lambda each: shares[each.request.owner], default=None)

    def _preempt_for(self, sequence: Sequence, shares: Counter[bytes]) -> bool:
        # Preempt back-pressured sequences first, except beam searches, which would restart.
        paused = [each for each in self.running if not each.request.listener.has_room() and not each.beam_count]
        if paused:
            self._requeue(paused[-1])
            return True
        # With a gap of one, two owners would preempt each other for ever.
        if max(shares.values(), default=0) >= shares[sequence.request.owner] + 2:
            self._requeue(self._preemption_victim())
            return True
        return False

    def _preemption_victim(self) -> Sequence:
        """The newest sequence of the owner with the most running."""
        shares = self._running_by_owner()
        return max(reversed(self.running), key=lambda sequence: shares[sequence.request.owner])

    def _running_by_owner(self) -> Counter[bytes]:
        return Counter(sequence.request.owner for sequence in self.running)

    # Changes of status.

    def _set_restoring(self, sequence: Sequence, futures: list[Future[Any]]) -> None:
        sequence.status = Status.RESTORING
        self.restoring[sequence] = futures
        self._wake_when_done(futures)

    def _queue_restored(self) -> None:
        for sequence, futures in list(self.restoring.items()):
            if not all(future.done() for future in futures):
                continue
            if sequence.restore_started:  # its pages are loaded, and it was first in line before
                self._requeue(sequence)
            else:  # its disk lookup is done, and it has not been in line yet
                self._remove(sequence)
                self.add(sequence)

    def _set_running(self, sequence: Sequence, allocation: Allocation) -> None:
        self._remove(sequence)
        owner, counts = sequence.request.owner, sequence.counts
        if owner in self._waiting:
            self._waiting[owner] = self._waiting.pop(owner)  # to the back of the owners
        sequence.status = Status.RUNNING
        sequence.allocation, sequence.computed = allocation, allocation.reused
        sequence.reported_queued = False
        if counts.cached is None:
            counts.cached = min(sequence.prompt_length, allocation.reused)
        elif not sequence.generated:  # preempted in its prefill, it may have lost pages that it had reused
            counts.cached = min(counts.cached, allocation.reused)
        self.running.append(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        """Put it first in its owner's queue. Its KV stays cached, so it recomputes only what is evicted meanwhile."""
        self._remove(sequence)
        if sequence.search:  # a beam search starts again from the prompt
            del sequence.tokens[sequence.prompt_length :]
        sequence.status = Status.WAITING
        self._waiting.setdefault(sequence.request.owner, deque()).appendleft(sequence)

    def _remove(self, sequence: Sequence) -> None:
        """Take it out of the collection that its status names. The caller gives it a new status."""
        self._shared.drop(sequence)
        if sequence.status is Status.RUNNING:
            assert sequence.allocation
            if sequence.search:
                sequence.search.reset(self._cache, keep=sequence.allocation)
            sequence.is_kept &= sequence.allocation.cache_key.is_kept  # it may be admitted again
            self._cache.release(sequence.allocation, sequence.tokens[: sequence.computed])
            sequence.allocation = None
            self.running.remove(sequence)
        elif sequence.status is Status.RESTORING:
            del self.restoring[sequence]
        elif sequence.status is Status.WAITING:
            owner = sequence.request.owner
            self._waiting[owner].remove(sequence)
            if not self._waiting[owner]:
                del self._waiting[owner]
