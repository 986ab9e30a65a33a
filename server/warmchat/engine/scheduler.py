"""Decides which tokens go in the next step, and who holds KV memory. It holds no tensors."""

from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from warmchat.cache.interface import Allocation, Cache
from warmchat.engine.placeholders import Watch
from warmchat.engine.sequence import Sequence, Status

MOST_RUNNING = 64
OLDEST_EVERY = 4  # short prompts are read first, but one step in this many goes to the oldest
WIDEN_AFTER = 200  # steps
MAX_SCORED_TOKENS = 128  # prompt tokens scored in one step, which bounds the memory of their logits

Plan = list[tuple[Sequence, int]]  # how many tokens each sequence is extended by; for a search, one for each beam


class Scheduler:
    def __init__(
        self,
        cache: Cache,
        step_tokens: int,
        shared_step_tokens: int,
        rope_variant: Callable[[int], int],
        watch: Watch,
    ) -> None:
        self._cache, self._rope_variant, self._watch = cache, rope_variant, watch
        self.restoring: dict[Sequence, list[Future[Any]]] = {}  # they hold up no others
        self.step_tokens = self._widest_step = step_tokens
        self._shared_step_tokens, self._good_steps = shared_step_tokens, 0
        self._most_running = min(MOST_RUNNING, step_tokens // 2)
        self.running: list[Sequence] = []  # in order of admission
        self.stranded: list[Sequence] = []  # running, but left out of the last plan for good
        self._waiting: dict[bytes, deque[Sequence]] = {}  # the owner admitted longest ago first
        self._reads: dict[bytes, int] = {}  # steps led by each owner with a prompt to read, the next to lead first

    @property
    def waiting(self) -> list[Sequence]:
        return [sequence for queue in self._waiting.values() for sequence in queue]

    @property
    def sequences(self) -> list[Sequence]:
        return [*self.running, *self.restoring, *self.waiting]

    @property
    def held_up(self) -> int:
        """How many are waiting for their turn or for their pages."""
        return len(self.restoring) + sum(map(len, self._waiting.values()))

    def add(self, sequence: Sequence, lookup: Future[None] | None = None) -> None:
        """It joins the line once `lookup`, the search for its pages, is done."""
        if lookup and not lookup.done():
            sequence.status = Status.RESTORING
            self.restoring[sequence] = [lookup]
            self._watch([lookup])
        else:
            sequence.status = Status.WAITING
            self._waiting.setdefault(sequence.request.owner, deque()).append(sequence)

    def finish(self, sequence: Sequence) -> None:
        self._remove(sequence)
        sequence.status = Status.FINISHED

    def _remove(self, sequence: Sequence) -> None:
        if sequence.status is Status.RUNNING:
            assert sequence.allocation
            if sequence.search:
                sequence.search.give_up_memory(self._cache, but=sequence.allocation)
            self._cache.release(sequence.allocation, sequence.tokens[: sequence.computed])
            sequence.allocation = None
            self.running.remove(sequence)
            return
        if self.restoring.pop(sequence, None):
            return
        self._waiting[sequence.request.owner].remove(sequence)
        if not self._waiting[sequence.request.owner]:
            del self._waiting[sequence.request.owner]

    def clear(self) -> list[Sequence]:
        """Drop all KV and all sequences, and return those."""
        sequences, self.running, self.restoring, self._waiting = self.sequences, [], {}, {}
        self.stranded = []
        self._cache.clear()
        for sequence in sequences:
            sequence.status, sequence.allocation = Status.FINISHED, None
        return sequences

    def narrow(self, rows: int, sequences: list[Sequence]) -> None:
        """A step of `rows` with these sequences ran out of memory. They start again from the KV that they have."""
        self.step_tokens, self._good_steps = max(1, rows // 2), 0
        for sequence in reversed(sequences):
            sequence.draft.tokens, sequence.draft.scheduled = [], 0
            self._requeue(sequence)

    def widen(self) -> None:
        """A step has worked."""
        self._good_steps += 1
        if self._good_steps % WIDEN_AFTER == 0:
            self.step_tokens = min(self._widest_step, 2 * self.step_tokens)

    def plan(self) -> Plan:
        """Decoding goes first, and prompts are read with what is left of the step."""
        for sequence in [sequence for sequence, loads in self.restoring.items() if all(map(Future.done, loads))]:
            if sequence.restore_started:
                self._requeue(sequence)
            else:
                self._remove(sequence)
                self.add(sequence)
        self._cache.poll()
        cramped = [sequence for sequence in list(self.running) if not self._make_room(sequence)]
        while self._waiting and not cramped and self._admit_next():
            pass
        ready = [
            sequence for sequence in self.running if sequence.request.listener.has_room() and sequence not in cramped
        ]
        ready = [sequence for sequence in ready if sequence.run_alone][:1] or ready
        plan = self._decoding([sequence for sequence in ready if sequence.pending == 1])
        rows, scored = sum(count for _, count in plan), MAX_SCORED_TOKENS
        budget = max(0, min(self._shared_step_tokens, self.step_tokens - rows)) if plan else self.step_tokens
        for sequence in self._reading_order([sequence for sequence in ready if sequence.pending > 1]):
            count = min(sequence.pending, budget)
            if count < sequence.pending and plan:
                # Others get a token from this step, so it is kept short.
                count = min(count, self._shared_step_tokens)
                budget = count
            if count := self._readable(sequence, min(count, scored) if sequence.scoring else count):
                plan.append((sequence, count))
                budget -= count
                scored -= count if sequence.scoring else 0
        return plan

    def _decoding(self, sequences: list[Sequence]) -> Plan:
        plan: Plan = []
        room = self.step_tokens
        for sequence in sorted(sequences, key=lambda each: each.beam_count):
            count = self._readable(sequence, 1) * max(1, sequence.beam_count)
            if count and (count <= room or not plan):
                plan.append((sequence, count))
                room -= count
        return plan

    def _readable(self, sequence: Sequence, count: int) -> int:
        """How many of its next tokens need no embedding that is still to be computed."""
        if sequence.request.placeholders:
            count = sequence.request.placeholders.ready(sequence.tokens[sequence.computed :][:count], self._watch)
            if sequence.request.placeholders.failure:
                self.stranded.append(sequence)
                return 0
        return count

    def _reading_order(self, sequences: list[Sequence]) -> list[Sequence]:
        present = {sequence.request.owner for sequence in sequences}
        known = {owner: reads for owner, reads in self._reads.items() if owner in present}
        owners = known | {sequence.request.owner: 0 for sequence in sequences if sequence.request.owner not in known}
        order: list[Sequence] = []
        for owner, reads in owners.items():
            own = [sequence for sequence in sequences if sequence.request.owner == owner]
            order += own if reads % OLDEST_EVERY == OLDEST_EVERY - 1 else sorted(own, key=lambda each: each.pending)
        if order:
            owners[order[0].request.owner] = owners.pop(order[0].request.owner) + 1
        self._reads = owners
        return order

    def _make_room(self, sequence: Sequence) -> bool:
        """False if it must sit this step out, as pages that are loading will soon be free."""
        if sequence.status is Status.RUNNING and sequence.rope_variant != self._rope_variant(len(sequence.tokens)):
            self._requeue(sequence)  # it is admitted again under its new regime, and read afresh
        while sequence.allocation and not self._grow(sequence, sequence.allocation):
            if self._cache.is_restoring:
                return False
            if sequence.beam_count and self.running == [sequence]:
                self.stranded.append(sequence)
                return False
            self._requeue(self._greediest())
        return True

    def _grow(self, sequence: Sequence, allocation: Allocation) -> bool:
        if sequence.search and sequence.beam_count:
            return sequence.search.place(self._cache, sequence.prompt_length)
        return self._cache.grow(allocation, len(sequence.tokens))

    def _acquire(self, sequence: Sequence, reusable: list[int]) -> Allocation | None:
        allocation = self._cache.acquire(reusable, sequence.cache_key)
        if allocation and not self._cache.grow(allocation, len(sequence.tokens)):
            self._cache.release(allocation, reusable[: allocation.reused])
            return None
        return allocation

    def _admit_next(self) -> bool:
        shares = Counter(sequence.request.owner for sequence in self.running)
        firsts = (
            next((each for each in queue if each.request.listener.has_room()), None) for queue in self._waiting.values()
        )
        # One whose pages have just been loaded goes first, or the next one's loads would evict them.
        sequence = min(
            filter(None, firsts), key=lambda each: (not each.restore_started, shares[each.request.owner]), default=None
        )
        if sequence is None:
            return False
        owner = sequence.request.owner
        sequence.rope_variant = self._rope_variant(len(sequence.tokens))
        allocation = None
        if len(self.running) < self._most_running:
            reusable = sequence.tokens[: sequence.scoring.position] if sequence.scoring else sequence.tokens
            if not sequence.restore_started and (loads := self._cache.restore(reusable, sequence.cache_key)):
                self._remove(sequence)
                sequence.restore_started, self.restoring[sequence] = True, loads
                sequence.status = Status.RESTORING
                self._watch(loads)
                return True
            allocation = self._acquire(sequence, reusable)
            sequence.restore_started = False
        if allocation is None:
            # One that is waiting for its reader may wait for long, and only a search would lose its work.
            paused = [each for each in self.running if not (each.request.listener.has_room() or each.beam_count)]
            if not paused and max(shares.values(), default=0) < shares[owner] + 2:
                return False
            self._requeue(paused[-1] if paused else self._greediest())
            return True
        self._remove(sequence)
        if owner in self._waiting:
            self._waiting[owner] = self._waiting.pop(owner)
        sequence.allocation, sequence.computed, sequence.reported_queued = allocation, allocation.reused, False
        if (cached := sequence.counts.cached) is None:
            sequence.counts.cached = min(sequence.prompt_length, allocation.reused)
        elif not sequence.generated:
            sequence.counts.cached = min(cached, allocation.reused)
        sequence.status = Status.RUNNING
        self.running.append(sequence)
        return True

    def _greediest(self) -> Sequence:
        """The newest sequence of the owner that runs the most."""
        shares = Counter(sequence.request.owner for sequence in self.running)
        return max(reversed(self.running), key=lambda sequence: shares[sequence.request.owner])

    def _requeue(self, sequence: Sequence) -> None:
        """Put it first in line. Its KV stays cached, so it loses only what others take meanwhile."""
        self._remove(sequence)
        if sequence.search:
            del sequence.tokens[sequence.prompt_length :]
        sequence.status = Status.WAITING
        self._waiting.setdefault(sequence.request.owner, deque()).appendleft(sequence)
