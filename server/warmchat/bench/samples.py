"""What a scenario is given, and what it gives back."""

import random
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from warmchat.bench.targets import Target, Timed


@dataclass(frozen=True, slots=True)
class Setup:
    history: int
    reply: int
    typing_speed: float = 5.0  # characters a second
    prompts: tuple[str, ...] = ()
    restart: str | None = None  # a shell command
    # Found out from the server.
    sentence_tokens: float = 14.0
    opening_tokens: int = 50
    cache_tokens: int = 0

    def sentences(self, tokens: int) -> int:
        """That make an opening message of this many tokens."""
        return max(1, round((tokens - self.opening_tokens) / self.sentence_tokens))


@dataclass(frozen=True, slots=True)
class Sample:
    measure: str
    unit: str  # "ms", where less is better, "tokens/s", "%", "requests/s" or "requests"
    value: float | None
    tokens: dict[str, Any] = field(default_factory=dict)  # the counts behind it
    baseline: str | None = None  # another measure of the same server to compare with
    missing: str = "reply too short"  # why there may be no value


Scenario = Callable[[Target, random.Random, Setup], Awaitable[list[Sample]]]


def _counts(timed: Timed) -> dict[str, Any]:
    return {name: count for name, count in asdict(timed).items() if "tokens" in name}


def first_token(measure: str, timed: Timed, baseline: str | None = None) -> Sample:
    return Sample(measure, "ms", timed.first_token_ms(), _counts(timed), baseline)


def decoding(measure: str, replies: list[Timed], baseline: str | None = None) -> Sample:
    total = Timed.joined(replies)
    return Sample(measure, "tokens/s", total.decode_rate(), _counts(total), baseline)


def total_rate(measure: str, replies: list[Timed], baseline: str | None = None) -> Sample:
    """Of replies that ran at once, from the first send to the last token."""
    seconds = max(timed.arrivals[-1] for timed in replies if timed.arrivals) - min(timed.sent for timed in replies)
    total = sum(timed.completion_tokens for timed in replies)
    return Sample(measure, "tokens/s", total / seconds, {"completion_tokens": total}, baseline)
