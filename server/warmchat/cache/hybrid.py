"""The cache of a model that has recurrent layers: KV pages, and states at chosen positions among them.

A sequence resumes from the last state that its prompt begins with. While it runs, `Allocation.states` holds slots of
its own: the latest state, and earlier ones that are worth keeping.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

from warmchat.cache.disk.files import PageFiles
from warmchat.cache.futures import all_done
from warmchat.cache.paged import PagedCache
from warmchat.cache.prefix import Node, last_page, match_prefix, whole_pages
from warmchat.cache.saved_states import SavedStates
from warmchat.cache.types import NO_SESSION, Allocation, CacheKey, PageMemory, StatePlan

MIN_SLOTS, WANTED_SLOTS, MAX_SLOTS = 4, 32, 4096
WANTED_BYTES = 1 << 30
UNSENT_TIPS = 3  # so that a backspace, or more text after the template's closing tokens, finds a state close by


def wanted_state_memory(state_bytes: int) -> int:
    return min(MAX_SLOTS * state_bytes, max(WANTED_BYTES, WANTED_SLOTS * state_bytes))


def split_memory(memory: int, page_bytes: int, state_bytes: int, wanted: int | None = None) -> tuple[int, int]:
    """How many pages and states a cache of `memory` bytes holds. The states get what is `wanted`, up to half of it."""
    for_states = min(memory // 2, MAX_SLOTS * state_bytes, wanted or wanted_state_memory(state_bytes))
    slots = max(MIN_SLOTS, for_states // state_bytes) if state_bytes else 0
    return max(0, memory - slots * state_bytes) // page_bytes, slots


class HybridCache(PagedCache):
    """See `Cache` for what its methods promise."""

    saved_states: SavedStates

    def __init__(self, pages: int, memory: PageMemory, slots: int, state_memory: PageMemory) -> None:
        super().__init__(pages, memory)
        self.saved_states = SavedStates(slots, state_memory)

    def add_tiers(self, host_pages: int, files: PageFiles | None, disk_pages: int, context: int) -> None:
        super().add_tiers(host_pages, files, disk_pages, context)
        self._restorer.on_found(self.saved_states.look_on_disk)

    @property
    def is_restoring(self) -> bool:
        return super().is_restoring or self.saved_states.is_restoring

    def restore(self, tokens: Sequence[int], cache_key: CacheKey) -> list[Future[bool]]:
        loads = super().restore(tokens, cache_key)
        on_device = sum(
            match.length for match in match_prefix([self.device.index], tokens[:-1], cache_key, self._page_size)
        )
        return loads + self.saved_states.restore_last(list(self._places(tokens[:on_device], cache_key).values()))

    def acquire(self, tokens: Sequence[int], cache_key: CacheKey) -> Allocation | None:
        saved_states, size = self.saved_states, self._page_size
        with_kv = list(tokens[: self._match(tokens[:-1], cache_key).length])
        places = self._places(with_kv, cache_key)
        saved_length = next((length for length in reversed(places) if saved_states.find(places[length])), 0)
        saved_state = saved_states.find(places[saved_length]) if saved_length else None
        tips = saved_states.tips(cache_key)
        usable = {len(tip.tokens): tip for tip in tips if with_kv[: len(tip.tokens)] == tip.tokens}
        reused = max([saved_length, *usable])
        if not self._has_room(tokens, reused, cache_key):
            return None

        states = {length: saved_states.take_tip(tip) for length, tip in usable.items()}
        if cache_key.session != NO_SESSION:  # otherwise they are other conversations'
            for tip in tips:
                if tip.is_valid:
                    saved_states.device.free(tip.page)
        for length in sorted(self._boundaries(cache_key)):
            if length <= len(with_kv) and cache_key.purpose != "unsent" and cache_key.is_kept:
                saved_states.touch(places[length], cache_key.session)
        if reused not in states:
            slot = saved_states.copy_out(saved_state, cache_key) if saved_state else saved_states.take()
            if slot is None:
                for length, held in states.items():
                    saved_states.add_tip(held, tokens[:length], cache_key)
                return None
            states[reused] = slot
        allocation = self._acquire(tokens, reused, cache_key)
        assert allocation and allocation.reused == reused
        allocation.states = states
        if cache_key.purpose == "turn" and (parting := len(with_kv) // size * size) > reused:
            # This prompt parts from an earlier one where no state was saved, so a later one may well part there too.
            allocation.cache_key = replace(cache_key, boundaries=(*cache_key.boundaries, parting))
        return allocation

    def plan_states(self, allocation: Allocation, tokens: Sequence[int], span: range, drafts: int = 0) -> StatePlan:
        saved_states, cache_key, states = self.saved_states, allocation.cache_key, allocation.states
        source, kept = states[span.start], self._lengths_to_keep(allocation, span)
        if allocation.rewinds_to is not None:
            kept.update(range(allocation.rewinds_to, span.stop))
        for length in sorted(states.keys() - {span.start}):
            if length not in kept or length > span.start:  # the later ones follow rejected draft tokens
                saved_states.release(states.pop(length))
            elif cache_key.purpose != "unsent" and length in self._boundaries(cache_key):
                self._publish_state(allocation, tokens[:length])

        target = saved_states.take() if span.start in kept else None
        targets = {span.stop: states.pop(span.start) if target is None else target}
        for length in sorted((each for each in kept if span.start < each < span.stop), reverse=True):
            if (slot := saved_states.take()) is not None:
                targets[length] = slot
        # Draft tokens are worth less than saved states, so they leave most of the pool alone.
        spare = saved_states.device.page_count // 2 - saved_states.held
        for length in range(span.stop + 1, span.stop + 1 + min(drafts, spare)):
            slot = saved_states.take()
            assert slot is not None
            targets[length] = slot
        states |= targets
        return StatePlan(source, targets)

    def fork(self, allocation: Allocation, length: int) -> Allocation | None:
        slot = self.saved_states.take()
        if slot is None:
            return None
        forked = super().fork(allocation, length)
        if forked is None:
            self.saved_states.release(slot)
            return None
        self.saved_states.memory.copy(allocation.states[length], slot)
        forked.states = {length: slot}
        return forked

    def share(self, allocation: Allocation, computed: Sequence[int], length: int) -> int:
        """The pages are of no use without a state at their end, so the sequence is made to save one there."""
        super().share(allocation, computed, length)
        cache_key, parting = allocation.cache_key, length - length % self._page_size
        if not cache_key.is_shareable or parting <= allocation.reused:
            return 0
        if parting >= len(computed):
            allocation.cache_key = replace(cache_key, boundaries=(*cache_key.boundaries, parting))
            return parting + 1  # until then, the sequence itself needs that state
        for kept in {parting, *self._boundaries(cache_key)} & allocation.states.keys():
            if kept <= parting:
                self._publish_state(allocation, computed[:kept])
        return 0

    def release(self, allocation: Allocation, computed: Sequence[int]) -> None:
        cache_key, states = allocation.cache_key, allocation.states
        if not cache_key.is_kept:
            computed = []
        kept = self._lengths_to_keep(allocation, range(len(computed), len(computed)))
        for length in sorted(states):
            if not 0 < length <= len(computed) or length not in {*kept, len(computed)}:
                self.saved_states.release(states.pop(length))
            elif length in kept and cache_key.purpose != "unsent":
                self._publish_state(allocation, computed[:length])
            else:
                self.saved_states.add_tip(states.pop(length), computed[:length], cache_key)
        super().release(allocation, computed)

    def set_attached(self, session: str, attached: bool) -> None:
        super().set_attached(session, attached)
        self.saved_states.set_attached(session, attached)

    def forget(self, session: str) -> Future[None]:
        pages = self._pages_to_forget(session)
        return all_done([self._drop(session, pages), self.saved_states.forget(session, pages)])

    def set_writes_postponed(self, postponed: bool) -> None:
        super().set_writes_postponed(postponed)
        self.saved_states.set_writes_postponed(postponed)

    def poll(self) -> None:
        super().poll()
        self.saved_states.poll()

    def clear(self) -> None:
        super().clear()
        self.saved_states.clear()

    def close(self) -> None:
        super().close()
        self.saved_states.close()

    def _boundaries(self, cache_key: CacheKey) -> set[int]:
        """The lengths at which a state is saved for later prompts."""
        return _aligned(cache_key.boundaries, self._page_size) | set(cache_key.exact_boundaries)

    def _places(self, tokens: Sequence[int], cache_key: CacheKey) -> dict[int, Node]:
        """Where in `tokens` there may be a saved state: by ascending length, the page that ends there."""
        size = self._page_size
        whole = list(whole_pages(tokens, cache_key, size))
        places = {(page.depth + 1) * size: page for page in whole}
        for length in cache_key.exact_boundaries:
            if length <= len(tokens):
                places[length] = last_page(tokens[:length], cache_key, size, whole)
        return dict(sorted(places.items()))

    def _lengths_to_keep(self, allocation: Allocation, span: range) -> set[int]:
        """The earlier states that are worth a slot once the tokens in `span` are computed."""
        cache_key = allocation.cache_key
        kept = self._boundaries(cache_key)
        if cache_key.purpose not in ("background", "spare"):  # those would publish a saved state after every chunk
            kept |= _aligned([span.stop], self._page_size)  # the sequence may stop at any moment
        if cache_key.typed_length:  # more may yet be typed, so the reply's states must not displace these
            kept.update(length for length in allocation.states if 0 < length <= cache_key.typed_length)
        elif cache_key.purpose == "unsent":
            earlier = sorted(length for length in allocation.states if 0 < length < span.stop)
            kept.update(earlier[1 - UNSENT_TIPS :])
        return kept

    def _publish_state(self, allocation: Allocation, tokens: Sequence[int]) -> None:
        cache_key, slot = allocation.cache_key, allocation.states.pop(len(tokens))
        if cache_key.is_kept:
            self.saved_states.publish(slot, self._places(tokens, cache_key)[len(tokens)], cache_key.session)
        else:
            self.saved_states.release(slot)


def _aligned(lengths: Sequence[int], page_size: int) -> set[int]:
    """Each rounded down to whole pages."""
    return {length - length % page_size for length in lengths} - {0}
