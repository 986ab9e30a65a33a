"""What the scheduler asks of a KV cache. One thread makes all calls but `find_on_disk`, between steps."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from warmchat.cache.disk.files import PageFiles

NO_SESSION = ""  # KV that no session's deletion frees. It expires instead.
NO_SALT = b""  # the salt of the server's own tokens

# Unsent KV is only ever seen by its own session, and stays on the device. Spare work evicts no attached session.
Purpose = Literal["turn", "unsent", "background"]
Tier = Literal["device", "host", "disk"]
Bytes = NDArray[np.uint8]


@dataclass(frozen=True, slots=True)
class CacheKey:
    """Whose tokens these are."""

    salt: bytes  # only claims with the same one share KV
    session: str  # fit to be a folder's name
    shared_length: int = 0  # leading tokens that are the server's own, whose KV everyone shares
    purpose: Purpose = "turn"
    # The same tokens have different KV in different namespaces, so nothing is reused across them: not even the pages
    # that the salt leaves out. The engine puts the RoPE variant here.
    namespace: int = 0


@dataclass(slots=True, eq=False)
class Allocation:
    """A running sequence's hold on KV memory."""

    cache_key: CacheKey
    pages: list[int]
    reused: int  # leading tokens that already had KV when the lease was made


class Capabilities(NamedTuple):
    """What a cache can do beyond keeping each session's own KV."""

    can_rewind: bool  # drop any number of a sequence's last tokens, which speculative decoding needs
    can_share: bool  # reuse one session's KV for another that has the same prefix


class TierUse(NamedTuple):
    """In pages."""

    tier: Tier
    pages: int
    capacity: int
    hits: int  # reused by turns, since the start


class PageMemory(Protocol):
    """A runner's pool. `export` and `load` are called from other threads, on pages that no step is writing."""

    page_size: int  # in tokens
    layout: str  # changes whenever the same tokens might give other bytes

    @property
    def page_bytes(self) -> int: ...

    def copy(self, source: int, target: int) -> None: ...

    def export(self, page: int, count: int) -> Bytes:
        """A copy of the page, with zeros after its first `count` tokens: the rest is left over from other text."""

    def load(self, page: int, data: Bytes) -> None: ...


class Cache(Protocol):
    capacity: int  # the longest sequence that fits, in tokens
    capabilities: Capabilities

    @property
    def memory(self) -> PageMemory | None:
        """The pages behind the cache. Without any, it cannot offload to host memory or disk."""

    def add_tiers(self, host_pages: int, files: "PageFiles | None", disk_pages: int, context: int) -> None:
        """Give a cache that has `memory` its host and disk tiers."""

    @property
    def allocated(self) -> int:
        """Tokens of room that running sequences hold."""

    @property
    def is_restoring(self) -> bool: ...

    def usage(self) -> tuple[TierUse, ...]:
        """Empty for a cache that has no pages."""

    def find_on_disk(self, tokens: Sequence[int], cache_key: CacheKey) -> Future[None] | None:
        """Start to find what other replicas have left of `tokens`, if that is worth a wait. `restore` then knows it."""

    def restore(self, tokens: Sequence[int], cache_key: CacheKey) -> list[Future[bool]]:
        """Start to bring back what lower tiers have of `tokens`. Call `acquire` once the results are done."""

    def acquire(self, tokens: Sequence[int], cache_key: CacheKey) -> Allocation | None:
        """Make room for all of `tokens`, evicting idle KV, or return None if running sequences hold too much.

        The longest prefix on the device is reused, short of the last token, whose logits are needed.
        """

    def grow(self, allocation: Allocation, length: int) -> bool:
        """Make room for `length` tokens, if there is any."""

    def fork(self, allocation: Allocation, length: int) -> Allocation | None:
        """Another lease with the KV of all `length` tokens of this one and room for one more, if that fits."""

    def release(self, allocation: Allocation, computed: Sequence[int]) -> None:
        """End the lease. The KV of the `computed` tokens stays warm until its room is needed."""

    def set_attached(self, session: str, attached: bool) -> None:
        """An attached session is evicted last. Its unsent pages go when it is no longer one."""

    def forget(self, session: str) -> Future[None]:
        """Drop the KV that only this session used, in every tier. It must hold no lease."""

    def free_idle(self) -> bool:
        """Give idle KV's memory back to the device, and say whether there was any to give."""

    def poll(self) -> None:
        """Take in finished copies and drop what has expired. Call it before each step."""

    def clear(self) -> None:
        """Drop all leases, and all KV on the device."""

    def close(self) -> None: ...


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
