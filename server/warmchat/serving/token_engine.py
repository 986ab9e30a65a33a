"""What a `Generator` asks of whatever computes its model: token ids in, token ids out."""

from concurrent.futures import Future
from typing import Protocol

from warmchat.cache.types import CacheKey
from warmchat.engine.core import Load
from warmchat.engine.head_start import HeadStart
from warmchat.engine.prefetch import Prefetch
from warmchat.engine.sequence import EngineRequest
from warmchat.engine.speculative.speculator import Proposer
from warmchat.engine.speculative.translation import Translation


class TokenEngine(Protocol):
    """Our own `Engine`, which describes these methods, or an `OutsideEngine`. Any thread may call them."""

    @property
    def load(self) -> Load: ...

    @property
    def is_idle(self) -> bool: ...

    @property
    def healthy(self) -> bool: ...

    def add(self, request: EngineRequest) -> None: ...

    def prefetch(self, prefetch: Prefetch) -> None: ...

    def head_start(self, session: str) -> HeadStart | None: ...

    def prefetch_draft(self, translation: Translation, cache_key: CacheKey) -> None: ...

    def add_proposer(self, proposer: Proposer) -> None: ...

    def set_attached(self, session: str, attached: bool) -> None: ...

    def forget(self, session: str) -> Future[None]: ...

    def wake(self) -> None: ...

    def close(self) -> None: ...
