"""What differs between the kinds of engine."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from warmchat.output.vocabulary import Vocabulary
from warmchat.protocol.options import Options
from warmchat.sampling.params import Choice, SamplingParams
from warmchat.serving.outside.link import Link
from warmchat.serving.outside.slots import Slot


@dataclass(frozen=True, slots=True)
class Call:
    """One request to an engine. A reply may take several."""

    tokens: list[int]
    salt: bytes
    max_tokens: int = 1
    sampling: SamplingParams = field(default_factory=SamplingParams)
    penalties: Options = field(default_factory=Options)  # only its penalties and DRY count
    hidden_length: int = 0  # leading tokens that a penalty must not look at
    biases: Mapping[int, float] = field(default_factory=dict)
    end_tokens: Collection[int] = ()
    schema: dict[str, Any] | None = None


class Piece(NamedTuple):
    """A part of an engine's answer."""

    choices: Sequence[Choice] = ()
    cached: int | None = None  # the call's tokens whose KV was reused
    read: int | None = None  # those that have KV so far


class Dialect(ABC):
    """It is made once an engine has answered, with what that says of itself."""

    name: str
    context: int
    slot_count: int
    health_path: str
    lacks: Collection[str] = ()  # options, besides those that no engine has
    penalises_whole_prompt = False
    prefetch_chunk: int | None = None  # the most new tokens in one call, if a call cannot be stopped while it reads
    advice: str = ""  # for the operator

    def __init__(self, link: Link, vocabulary: Vocabulary) -> None:
        self._link, self._vocabulary = link, vocabulary

    @abstractmethod
    async def tokenize(self, text: str) -> list[int]: ...

    @abstractmethod
    async def check_cache(self, tokens: list[int], *, must_isolate: bool) -> None:
        """Try how it caches, with these tokens. Raises `StartupError` if it must keep identities apart, and cannot."""

    @abstractmethod
    def stream(self, call: Call, slot: Slot) -> AsyncGenerator[Piece]:
        """It may end before `max_tokens` without an end token. Raises `Unavailable` and `Failed`."""

    async def cached_for(self, call: Call, slot: Slot) -> int:
        """Run a call, and say only how many of its tokens were reused."""
        return max([piece.cached or 0 async for piece in self.stream(call, slot)], default=0)
