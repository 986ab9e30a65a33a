"""The values that the cache, the engine and the runners pass to each other."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

NO_SESSION = ""  # for KV that belongs to no session, so that it expires and is never deleted with one
NO_SALT = b""  # for the server's own tokens, whose KV every identity shares

# Why KV is computed:
# - turn: for a request.
# - unsent: a prefetch of text that is being typed. Only its own session can reuse it, and it stays on the device.
# - background: a prefetch of a history. It never evicts the KV of an attached session (one with a connected client).
# - spare: for a prompt other than the session's next one, such as its summary or its next trim. It leaves that one's
#   unsent pages and recurrent states alone.
Purpose = Literal["turn", "unsent", "background", "spare"]
Tier = Literal["device", "host", "disk"]
Bytes = NDArray[np.uint8]


@dataclass(frozen=True, slots=True)
class CacheKey:
    """What decides, besides its tokens, which cached KV a sequence may reuse."""

    salt: bytes  # one for each identity; past `shared_length`, only keys with the same salt share KV
    session: str  # must be safe as a folder's name
    shared_length: int = 0  # leading tokens that are the server's own (its system prompt), and so are not salted
    purpose: Purpose = "turn"
    # The same tokens have different KV in different namespaces, so nothing is reused across them: not even the pages
    # that the salt leaves out. The engine puts the RoPE variant here.
    namespace: int = 0
    boundaries: tuple[int, ...] = ()  # lengths near which a recurrent state is worth saving for later prompts
    is_kept: bool = True  # whether the sequence's KV stays cached; not if it was forgotten while in use
    typed_length: int = 0  # if a reply is begun after an unsent prompt, that prompt's length
    exact_boundaries: tuple[int, ...] = ()  # lengths at which a later prompt can resume exactly, in every tier

    @property
    def is_shareable(self) -> bool:
        """Whether other sequences may reuse its KV while it runs."""
        return self.is_kept and self.purpose == "turn"


@dataclass(slots=True, eq=False)
class Allocation:
    """The KV memory that a running sequence holds."""

    cache_key: CacheKey
    pages: list[int]
    reused: int  # leading tokens that already had KV when it was acquired
    states: dict[int, int] = field(default_factory=dict)  # slots of recurrent state, by the tokens that each has seen
    rewinds_to: int | None = None  # its holder may go back to this length or a later one, so those states are kept

    def forget(self) -> None:
        """Its holder may go on using it, but none of its KV will be cached."""
        self.cache_key = replace(self.cache_key, is_kept=False)


class StatePlan(NamedTuple):
    """Where a step finds a sequence's recurrent state, and where it puts later ones."""

    source: int  # a slot, which is not read at the start of a sequence
    targets: Mapping[int, int]  # slots, by the sequence's length; `source` may be among them


class Capabilities(NamedTuple):
    """What a cache can do beyond keeping each session's own KV."""

    can_rewind: bool  # drop the draft tokens that were rejected, which speculative decoding needs
    can_share: bool  # reuse one session's KV for another that has the same prefix


class TierUse(NamedTuple):
    """One tier's figures, all in pages."""

    tier: Tier
    pages: int
    capacity: int
    hits: int  # reused by turns, since the start


class PageMemory(Protocol):
    """A runner's pool. `export` and `load` are called from other threads, on pages that no step is writing."""

    page_size: int  # in tokens
    layout: str  # names the format; it must change whenever the same tokens might give other bytes

    @property
    def page_bytes(self) -> int: ...

    def copy(self, source: int, target: int) -> None: ...

    def export(self, page: int, count: int) -> Bytes:
        """A copy of the page, with zeros after its first `count` tokens: the rest is left over from other text."""

    def load(self, page: int, data: Bytes) -> None: ...

    def host_bytes(self, page: int) -> Bytes | None:
        """The page itself, if it can be written in place of `load`, which saves a copy."""


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    """How many leading tokens are equal."""
    differences = itertools.compress(itertools.count(), map(operator.ne, a, b))  # a loop in C, as prompts are long
    return next(differences, min(len(a), len(b)))
