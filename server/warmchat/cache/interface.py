"""What the scheduler asks of a KV cache. The engine's thread makes every call but `find_on_disk`, between steps."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

from warmchat.cache.disk.files import PageFiles
from warmchat.cache.saved_states import SavedStates
from warmchat.cache.types import Allocation, CacheKey, Capabilities, PageMemory, StatePlan, TierUse


class Cache(Protocol):
    capacity: int  # the longest sequence that fits, in tokens
    capabilities: Capabilities

    @property
    def memory(self) -> PageMemory | None:
        """The pages behind the cache. Without any, it cannot offload to host memory or disk."""

    @property
    def saved_states(self) -> SavedStates | None:
        """Where it keeps recurrent states beside its pages, if it does."""

    def add_tiers(self, host_pages: int, files: PageFiles | None, disk_pages: int, context: int) -> None:
        """Give a cache that has `memory` its host and disk tiers."""

    @property
    def allocated(self) -> int:
        """The memory that running sequences hold, in tokens."""

    @property
    def is_restoring(self) -> bool: ...

    def usage(self) -> tuple[TierUse, ...]:
        """Empty for a cache that has no pages."""

    def find_on_disk(self, tokens: Sequence[int], cache_key: CacheKey) -> Future[None] | None:
        """Start to look for pages of `tokens` that other replicas have written. None if that is not worth a wait.

        Call `restore` once the future is done.
        """

    def restore(self, tokens: Sequence[int], cache_key: CacheKey) -> list[Future[bool]]:
        """Start to load the pages of `tokens` from lower tiers. Call `acquire` once the futures are done."""

    def acquire(self, tokens: Sequence[int], cache_key: CacheKey) -> Allocation | None:
        """Make room for all of `tokens`, evicting idle KV, or return None if running sequences hold too much.

        The longest prefix on the device is reused, short of the last token, whose logits are needed.
        """

    def grow(self, allocation: Allocation, length: int) -> bool:
        """Make room for `length` tokens. Return False if running sequences hold too much."""

    def plan_states(
        self, allocation: Allocation, tokens: Sequence[int], span: range, drafts: int = 0
    ) -> StatePlan | None:
        """Call it before a step computes the positions in `span`. None unless the cache has `saved_states`.

        Of the `drafts` draft tokens that would follow, only those that get a target may be run.
        """

    def fork(self, allocation: Allocation, length: int) -> Allocation | None:
        """A new allocation with the KV of this one's `length` tokens and room for one more, if that fits."""

    def share(self, allocation: Allocation, computed: Sequence[int], length: int) -> int:
        """Another prompt begins with the first `length` tokens of this running sequence. Let it reuse their KV.

        Return how many tokens the sequence must have computed before another call would share more, or 0.
        """

    def release(self, allocation: Allocation, computed: Sequence[int]) -> None:
        """End the allocation. The KV of the `computed` tokens stays cached until its memory is needed."""

    def set_attached(self, session: str, attached: bool) -> None:
        """An attached session's KV is evicted last. Detaching drops its unsent pages."""

    def forget(self, session: str) -> Future[None]:
        """Drop the session's KV and tokens from every tier, but for the pages that another session has used.

        Allocations that hold any of it stay usable, and cache nothing when they are released. The future is done once
        the files are gone, and no copy, load or search that began earlier is still running.
        """

    def free_idle(self) -> bool:
        """Give idle KV's memory back to the device, and say whether there was any to give."""

    def set_writes_postponed(self, postponed: bool) -> None:
        """While set, writes to disk wait for some seconds, unless an eviction, a deletion or closing needs them."""

    def poll(self) -> None:
        """Complete the restores that have loaded, and drop expired pages. Call it before each step."""

    def clear(self) -> None:
        """Drop all allocations, and all KV on the device."""

    def close(self) -> None: ...
