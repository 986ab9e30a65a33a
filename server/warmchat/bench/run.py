"""Runs the scenarios, taking the servers in turn so that a noisy machine is unfair to none."""

import asyncio
import json
import random
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx
from rich.console import Console

from warmchat.bench import editing, keeping_warm, reading_ahead, report, speculating, texts
from warmchat.bench.samples import Sample, Scenario, Setup
from warmchat.bench.scenarios import busy, calibrate, long, many, short
from warmchat.bench.targets import BenchError, Native, Peer, Target
from warmchat.bench.trace.file import read_trace
from warmchat.bench.trace.run import TraceRun, TraceSetup, find_lexicon

REST_SECONDS = 0.3  # lets the last server's threads stop spinning
TIMEOUT_SECONDS = 600
WARM_UP_TOKENS = 4
USUAL = ["short", "long", "many", "busy"]
SCENARIOS: dict[str, Scenario] = {
    scenario.__name__: scenario
    for scenario in (
        *(short, long, many, busy, editing.edit),
        *(reading_ahead.typed, reading_ahead.spoken, reading_ahead.turns, reading_ahead.typists),
        *(keeping_warm.system, keeping_warm.evicted, keeping_warm.restart, keeping_warm.rotation),
        *(speculating.quote, speculating.chat, speculating.chat_hot, speculating.chat_long, speculating.chat_many),
    )
}


def _prompts(path: Path) -> tuple[str, ...]:
    try:
        prompts = texts.read_prompts(path)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise BenchError(
            f"--prompts: cannot read {path} as UTF-8 lines of text, or of JSON with turns: {error}"
        ) from None
    if not prompts:
        raise BenchError(f"--prompts: {path} is empty")
    return prompts


@asynccontextmanager
async def _warmed_up(targets: list[Target]) -> AsyncIterator[None]:
    """A deleted session takes its KV with it. So one stays, or only the peers would keep the template's opening."""
    async with AsyncExitStack() as chats:
        for target in targets:
            chat = await chats.enter_async_context(target.conversation())
            await chat.say(texts.opening(random.Random(), 1), WARM_UP_TOKENS)
            await chat.leave()
        yield


async def _measure(
    targets: list[Target], names: list[str], rounds: int, setup: Setup
) -> AsyncIterator[tuple[str, Sample]]:
    log = Console(stderr=True)
    run = secrets.token_hex(8)
    for number in range(rounds):
        log.out(f"round {number + 1} of {rounds}", highlight=False)
        first = number % len(targets)
        for name in names:
            for target in targets[first:] + targets[:first]:
                await asyncio.sleep(REST_SECONDS)
                # Two ways into one server share its cache, so they must not be given the same text.
                own = isinstance(target, Peer) and target.is_ours
                for sample in await SCENARIOS[name](target, random.Random(f"{run} {name} {number} {own}"), setup):
                    yield target.name, sample


async def _report(measuring: AsyncIterator[tuple[str, Sample]], facts: dict[str, Any], json_path: Path | None) -> None:
    """A run can take an hour, so one that fails or is interrupted still reports what it has."""
    samples: report.Samples = {}
    try:
        async for name, sample in measuring:
            samples.setdefault(sample.measure, {}).setdefault(name, []).append(sample)
    finally:
        if samples:
            measures = report.summarise(samples, Native.name)
            console = Console()
            console.width = console.width if console.is_terminal else 140
            console.print(report.table(measures))
            if json_path:
                json_path.write_text(json.dumps({"format": 1, **facts, "measures": measures}, indent=1) + "\n")


def _check_writable(json_path: Path | None) -> None:
    if json_path and (json_path.is_dir() or not json_path.parent.is_dir()):
        raise BenchError(f"--json: cannot write {json_path}")


def _http_client() -> httpx.AsyncClient:
    # A peer may close an idle connection just as the next request is sent on it, so none is used twice.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.AsyncClient(timeout=TIMEOUT_SECONDS, limits=limits, trust_env=False)


async def run_bench(
    url: str,
    token: str | None,
    peers: list[str],
    peer_model: str | None,
    scenarios: list[str],
    rounds: int,
    setup: Setup,
    json_path: Path | None,
    prompts: Path | None = None,
) -> None:
    setup = replace(setup, prompts=_prompts(prompts)) if prompts else setup
    if "restart" in scenarios and not setup.restart:
        raise BenchError("--scenario restart needs --restart, a command that restarts the server")
    if unknown := set(scenarios) - set(SCENARIOS):
        raise BenchError(f"--scenario: expected one of {', '.join(SCENARIOS)}, got {min(unknown)!r}")
    _check_writable(json_path)
    async with _http_client() as http:
        ours = Native(url, token, http)
        server = await ours.describe()
        targets: list[Target] = [ours, *(Peer(peer, peer_model or server["model"], http, ours) for peer in peers)]
        setup = await calibrate(ours, replace(setup, cache_tokens=server["cache_tokens"]))
        async with _warmed_up(targets):
            await _report(_measure(targets, scenarios or USUAL, rounds, setup), {"server": server}, json_path)


async def run_trace(
    url: str,
    token: str | None,
    peers: list[str],
    peer_model: str | None,
    rounds: int,
    setup: TraceSetup,
    json_path: Path | None,
) -> None:
    trace = read_trace(setup.path)
    _check_writable(json_path)
    async with _http_client() as http:
        ours = Native(url, token, http)
        server = await ours.describe()
        servers = [Peer(ours.base, server["model"], http, ours, ours.name)]
        servers += [Peer(peer, peer_model or server["model"], http, ours) for peer in peers]
        run = TraceRun(trace, setup, await find_lexicon(ours), server)
        await _report(run.measure(servers, rounds), {"server": server, "trace": run.facts}, json_path)
