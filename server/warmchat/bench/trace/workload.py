"""Scales a trace's requests to a server, and gives them text."""

import bisect
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from warmchat.bench.targets import BenchError
from warmchat.bench.trace.file import BLOCK_TOKENS, TracedRequest
from warmchat.bench.trace.sampling import sample
from warmchat.cache.types import common_prefix

SPARE_TOKENS = 2  # of the context, for a BOS and for a server that counts the last token


class Lexicon(NamedTuple):
    """Words of equally many tokens, so that a prompt's length and what it shares are known without a tokenizer."""

    words: tuple[str, ...]  # each with its leading space
    word_tokens: int


class Request(NamedTuple):
    arrival: float  # in seconds, at a mean rate of one request a second
    words: bytes  # indexes into the lexicon
    reply_tokens: int


@dataclass(frozen=True, slots=True)
class Workload:
    lexicon: Lexicon
    requests: list[Request]

    def prompt(self, request: Request) -> str:
        return "".join(self.lexicon.words[index] for index in request.words)

    @property
    def prompt_tokens(self) -> int:
        return self.lexicon.word_tokens * sum(len(request.words) for request in self.requests)

    @property
    def reply_tokens(self) -> int:
        return sum(request.reply_tokens for request in self.requests)

    def reusable_tokens(self) -> int:
        """What a cache would reuse that never evicts, and that has each prompt's KV as soon as the prompt arrives."""
        earlier: list[bytes] = []  # sorted, so a prompt's best match is next to where it would go
        total, word_tokens = 0, self.lexicon.word_tokens
        for _, words, _ in self.requests:
            place = bisect.bisect(earlier, words)
            shared = max((common_prefix(words, other) for other in earlier[max(0, place - 1) : place + 1]), default=0)
            total += min(shared * word_tokens, len(words) * word_tokens - 1)  # the last token is always computed
            earlier.insert(place, words)
        return total


class ScaledTrace:
    """A sample of a trace's requests, with every length scaled so that a block has `block_tokens`."""

    def __init__(
        self, trace: Sequence[TracedRequest], count: int, block_tokens: int, context: int, lexicon: Lexicon
    ) -> None:
        self._lexicon = lexicon
        self._block_words = max(1, block_tokens // lexicon.word_tokens)
        self.block_tokens = self._block_words * lexicon.word_tokens
        fitting = [request for request in trace if self._tokens(request) + SPARE_TOKENS <= context]
        self.too_long = len(trace) - len(fitting)
        if len(fitting) < 2:
            raise BenchError(f"--trace-block: at {block_tokens}, the requests do not fit a context of {context}")
        self._requests = sample(fitting, count, trace)

    def workload(self, seed: str) -> Workload:
        """Each seed gives other text, with the same lengths and the same shared blocks."""

        @cache
        def block(hash_id: int) -> bytes:
            rng = random.Random(f"{seed} {hash_id}")
            return bytes(rng.choices(range(len(self._lexicon.words)), k=self._block_words))

        first, last = self._requests[0].timestamp, self._requests[-1].timestamp
        mean_gap = (last - first) / (len(self._requests) - 1) or 1
        requests = [
            Request(
                (request.timestamp - first) / mean_gap,
                b"".join(map(block, request.hash_ids))[: self._prompt_words(request)],
                self._reply_tokens(request),
            )
            for request in self._requests
        ]
        return Workload(self._lexicon, requests)

    def _prompt_words(self, request: TracedRequest) -> int:
        return math.ceil(request.input_length * self._block_words / BLOCK_TOKENS)

    def _reply_tokens(self, request: TracedRequest) -> int:
        return max(1, round(request.output_length * self.block_tokens / BLOCK_TOKENS))

    def _tokens(self, request: TracedRequest) -> int:
        return self._prompt_words(request) * self._lexicon.word_tokens + self._reply_tokens(request)
