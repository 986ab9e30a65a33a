"""What the scheduler asks of a KV cache. One thread makes all calls, between steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(slots=True, eq=False)
class Lease:
    """A running sequence's hold on KV memory."""

    salt: bytes
    session: str
    pages: list[int]
    reused: int  # leading tokens that already had KV when the lease was made


class Cache(Protocol):
    capacity: int  # the longest sequence that fits, in tokens

    @property
    def leased(self) -> int:
        """Tokens of room that running sequences hold."""

    def acquire(self, tokens: Sequence[int], salt: bytes, session: str) -> Lease | None:
        """Make room for all of `tokens`, evicting idle KV, or return None if running sequences hold too much.

        The longest prefix cached under the same `salt` is reused, short of the last token, whose logits are needed.
        """

    def grow(self, lease: Lease, length: int) -> bool:
        """Make room for `length` tokens, if there is any."""

    def release(self, lease: Lease, computed: Sequence[int]) -> None:
        """End the lease. The KV of the `computed` tokens stays warm until its room is needed."""

    def forget(self, session: str) -> None:
        """Drop the KV that only this session used. It must hold no lease."""

    def clear(self) -> None:
        """Drop all KV and all leases."""


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
