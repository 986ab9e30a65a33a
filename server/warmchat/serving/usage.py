"""A reply's token counts. Every API and the metrics take theirs from here."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

from warmchat.engine.sequence import Counts
from warmchat.protocol.messages import Usage


@dataclass(frozen=True, slots=True)
class TokenUsage:
    prompt_tokens: int
    cached_tokens: int = 0  # prompt tokens whose KV was reused
    completion_tokens: int = 0  # includes the reasoning tokens and an end token
    reasoning_tokens: int = 0  # completion tokens up to and including the last one that produced reasoning
    proposed_tokens: int = 0  # draft tokens that were verified
    accepted_tokens: int = 0

    @property
    def computed_tokens(self) -> int:
        """Prompt tokens that had to be prefilled."""
        return self.prompt_tokens - self.cached_tokens

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def for_message(self) -> Usage:
        """The `usage` field of a stored message."""
        return Usage(
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            completion_tokens=self.completion_tokens,
            proposed_tokens=self.proposed_tokens,
            accepted_tokens=self.accepted_tokens,
        )


class UsageCounter:
    """Counts one reply's tokens.

    A resumed reply is given its replayed tokens too, so its completion and reasoning counts cover the whole reply. Its
    cached and draft counts are those of the run that finished it.
    """

    def __init__(self, prompt_tokens: int) -> None:
        self._prompt_tokens = prompt_tokens
        self._completion_tokens = 0
        self._reasoning_tokens = 0

    @property
    def total_tokens(self) -> int:
        return self._prompt_tokens + self._completion_tokens

    def add_token(self, *, is_reasoning: bool) -> None:
        self._completion_tokens += 1
        if is_reasoning:
            self._reasoning_tokens = self._completion_tokens

    def finish(self, counts: Counts) -> TokenUsage:
        return TokenUsage(
            prompt_tokens=self._prompt_tokens,
            cached_tokens=counts.cached or 0,
            completion_tokens=self._completion_tokens,
            reasoning_tokens=self._reasoning_tokens,
            proposed_tokens=counts.proposed,
            accepted_tokens=counts.accepted,
        )


def total_usage(usages: Sequence[TokenUsage]) -> TokenUsage:
    """The usage of a request with several prompts."""
    return TokenUsage(*map(sum, zip(*map(astuple, usages), strict=True)))


def request_usage(prefill: TokenUsage, replies: Sequence[TokenUsage]) -> TokenUsage:
    """The usage of a request with any number of replies to one prompt.

    The prompt counts once. `prefill` is the usage of the job that ran first, since later jobs only reuse its KV.
    """
    return TokenUsage(
        prompt_tokens=prefill.prompt_tokens,
        cached_tokens=prefill.cached_tokens,
        completion_tokens=sum(reply.completion_tokens for reply in replies),
        reasoning_tokens=sum(reply.reasoning_tokens for reply in replies),
        proposed_tokens=sum(reply.proposed_tokens for reply in replies),
        accepted_tokens=sum(reply.accepted_tokens for reply in replies),
    )
