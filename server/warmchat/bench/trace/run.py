"""Replays a trace on each server in turn, and turns the replays into samples."""

import asyncio
import math
import secrets
import statistics
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console

from warmchat.bench import texts
from warmchat.bench.samples import Sample
from warmchat.bench.targets import BenchError, Native, Peer, Timed
from warmchat.bench.trace import rates
from warmchat.bench.trace.file import TracedRequest
from warmchat.bench.trace.replay import TAIL, Replay, percentile, replay
from warmchat.bench.trace.sampling import possible_share
from warmchat.bench.trace.workload import Lexicon, ScaledTrace, Workload

REST_SECONDS = 1.0  # lets the last server finish writing its cache
LOAD = 0.5  # the default rate would keep our server busy for this share of the time, if it batched nothing
PROBES = 5


@dataclass(frozen=True, slots=True)
class TraceSetup:
    path: Path
    requests: int
    block_tokens: int
    rates: tuple[float, ...] = ()  # requests a second
    limit: float | None = None  # seconds to the first token, at the 99th percentile

    def __post_init__(self) -> None:
        for flag, value in [*(("--trace-rate", rate) for rate in self.rates), ("--trace-p99", self.limit)]:
            if value is not None and not 0 < value < math.inf:
                raise BenchError(f"{flag}: expected a number above 0, got {value:g}")
        if self.limit and len(self.rates) > 1:
            raise BenchError("--trace-p99 searches for a rate, so it takes only one --trace-rate, to start from")


async def find_lexicon(ours: Native) -> Lexicon:
    """The words that have the usual number of tokens in this model, which is one in all but the smallest."""
    words = [f" {word}" for word in texts.SHORT_WORDS]
    # Each is counted after another word, as some tokenizers add a space at the start of a text.
    first = await ours.count_tokens(words[0])
    counts = {word: await ours.count_tokens(words[0] + word) - first for word in words}
    usual = statistics.mode(counts.values())
    return Lexicon(tuple(word for word in words if counts[word] == usual), usual)


class TraceRun:
    def __init__(self, trace: list[TracedRequest], setup: TraceSetup, lexicon: Lexicon, server: dict[str, Any]) -> None:
        """`server` is what ours says of itself."""
        self._setup, self._log, self._run = setup, Console(stderr=True, highlight=False), secrets.token_hex(8)
        self._scaled = ScaledTrace(trace, setup.requests, setup.block_tokens, server["context"], lexicon)
        workload = self._scaled.workload(self._run)
        self._cache_tokens = server["cache_tokens"]
        self.facts: dict[str, Any] = {
            "file": setup.path.name,
            "requests_in_file": len(trace),
            "possible_share_in_file": possible_share(trace),
            "too_long": self._scaled.too_long,
            "requests": len(workload.requests),
            "block_tokens": self._scaled.block_tokens,
            "prompt_tokens": workload.prompt_tokens,
            "reply_tokens": workload.reply_tokens,
            "working_set_tokens": workload.prompt_tokens - workload.reusable_tokens() + workload.reply_tokens,
        }

    async def measure(self, servers: list[Peer], rounds: int) -> AsyncIterator[tuple[str, Sample]]:
        """Each sample with its server's name. The first of `servers` is ours."""
        self._describe()
        for number, server in enumerate(servers):  # so that one that cannot serve is named before any long replay
            await _probe(server, self._scaled.workload(f"{self._run} warm-up {number}"), 1)
        first_rates = list(dict.fromkeys(self._setup.rates)) or [await self._default_rate(servers[0])]
        for number in range(rounds):
            self._log.out(f"round {number + 1} of {rounds}")
            first = number % len(servers)
            in_turn = servers[first:] + servers[:first]
            if limit := self._setup.limit:
                for server in in_turn:
                    for sample in await self._search(server, number, first_rates[0], limit):
                        yield server.name, sample
                continue
            for rate in first_rates:
                for server in in_turn:
                    workload, result = await self._replay(server, number, rate, None)
                    for sample in _samples(workload, result, f"at {rate:g} requests/s", server):
                        yield server.name, sample

    def _describe(self) -> None:
        facts, working_set = self.facts, self.facts["working_set_tokens"]
        self._log.out(
            f"{facts['requests']:,} of {facts['requests_in_file']:,} requests, with {facts['prompt_tokens']:,} prompt "
            f"tokens and {facts['reply_tokens']:,} reply tokens. The whole trace allows "
            f"{facts['possible_share_in_file']:.1%} reuse."
        )
        if facts["too_long"]:
            self._log.out(f"{facts['too_long']:,} were left out before sampling, as they do not fit the context.")
        held = f", and warmchat's device memory holds {self._cache_tokens / working_set:.0%} of it"
        self._log.out(f"The working set is {working_set:,} tokens{held if self._cache_tokens else ''}.")

    async def _default_rate(self, ours: Peer) -> float:
        workload = self._scaled.workload(f"{self._run} rate")
        replies = await _probe(ours, workload, PROBES)
        computed = sum(reply.prompt_tokens - (reply.cached_tokens or 0) for reply in replies)
        prefill = sum(reply.first_token_ms() for reply in replies) / 1000 / computed
        decode = 1 / (Timed.joined(replies).decode_rate() or 1 / prefill)
        seconds = prefill * (workload.prompt_tokens - workload.reusable_tokens()) + decode * workload.reply_tokens
        return float(f"{LOAD * len(workload.requests) / seconds:.2g}")

    async def _search(self, server: Peer, number: int, first_rate: float, limit: float) -> list[Sample]:
        workloads: dict[float, Workload] = {}
        replays: list[Replay] = []
        rate: float | None = first_rate
        while rate:
            workloads[rate], result = await self._replay(server, number, rate, limit)
            replays.append(result)
            rate = rates.next_rate(replays)
        best, tried = rates.best(replays), {"tried": [{"rate": each.rate, "held": each.held} for each in replays]}
        if not best:
            self._log.out(f"{server.name} held none of these rates: raise --trace-p99, or lower --trace-rate")
        elif all(each.held for each in replays):
            self._log.out(f"{server.name} held every rate: lower --trace-p99, or raise --trace-requests")
        measure = f"rate with {TAIL}% of first tokens in {limit:g} s"
        held = Sample(measure, "requests/s", best.rate if best else None, tried, missing="none held")
        if not best:
            return [held]
        return [held, *_samples(workloads[best.rate], best, "at that rate", server)]

    async def _replay(self, server: Peer, number: int, rate: float, limit: float | None) -> tuple[Workload, Replay]:
        # Two ways into one server share its cache, so they must not be given the same text.
        is_second_way = server.is_ours and server.name != Native.name
        workload = self._scaled.workload(f"{self._run} {number} {rate} {is_second_way}")
        await asyncio.sleep(REST_SECONDS)
        self._log.out(f"{server.name} at {rate:.3g} requests/s, for {len(workload.requests) / rate:.0f} s")
        result = await replay(server, workload, rate, limit)
        if result.failures and not result.replies and not result.was_too_slow:
            raise BenchError(result.failures[0])
        if result.failures:
            self._log.out(f"  {len(result.failures)} failed, the first with {result.failures[0]!r}")
        if result.was_too_slow:
            self._log.out("  too slow")
            await server.continue_text(texts.ASK, 1, Timed())  # waits until it has dropped the cancelled requests
        return workload, result


async def _probe(server: Peer, workload: Workload, count: int) -> list[Timed]:
    """Send this many requests of middling length, one after another."""
    by_length, replies = sorted(workload.requests, key=lambda request: len(request.words)), []
    for request in by_length[len(by_length) // 2 :][:count]:
        replies.append(timed := Timed())
        await server.continue_text(workload.prompt(request), request.reply_tokens, timed)
    return replies


def _samples(workload: Workload, result: Replay, when: str, server: Peer) -> list[Sample]:
    samples = [
        Sample(f"{name} {when}, {label}", "ms", percentile(values, percent))
        for name, values in (("first token", result.first_tokens_ms()), ("gap", result.gaps_ms()))
        for label, percent in (("median", 50), (f"{TAIL}th percentile", TAIL))
    ]
    possible, is_ours = f"the most reuse possible {when}", server.name == Native.name
    if is_ours:
        samples.append(Sample(possible, "%", 100 * workload.reusable_tokens() / workload.prompt_tokens))
    cached = [reply.cached_tokens for reply in result.replies if reply.cached_tokens is not None]
    counts = {
        "prompt_tokens": sum(reply.prompt_tokens for reply in result.replies),
        "cached_tokens": sum(cached) if cached else None,
        "completion_tokens": sum(reply.completion_tokens for reply in result.replies),
    }
    share = 100 * sum(cached) / sum(reply.prompt_tokens for reply in result.replies) if cached else None
    samples.append(Sample(f"tokens reused {when}", "%", share, counts, possible if is_ours else None, "not reported"))
    if result.failures:
        samples.append(Sample(f"failed {when}, and left out above", "requests", len(result.failures)))
    return samples
