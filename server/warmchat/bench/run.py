"""Runs the scenarios, taking the servers in turn so that a noisy machine is unfair to none."""

import asyncio
import json
import random
import secrets
from pathlib import Path

import httpx
from rich.console import Console

from warmchat.bench import report
from warmchat.bench.scenarios import SCENARIOS, Sizes, calibrate, short
from warmchat.bench.targets import BenchError, Native, Peer, Target

REST_SECONDS = 0.3  # lets the last server's threads stop spinning
TIMEOUT_SECONDS = 600


async def _measure(targets: list[Target], names: list[str], rounds: int, sizes: Sizes, log: Console) -> report.Samples:
    samples: report.Samples = {}
    run = secrets.token_hex(8)
    for target in targets:
        await short(target, random.Random(run), Sizes(sizes.history, 4))  # warms it up
    for number in range(rounds):
        log.out(f"round {number + 1} of {rounds}", highlight=False)
        first = number % len(targets)
        for name in names:
            for target in targets[first:] + targets[:first]:
                await asyncio.sleep(REST_SECONDS)
                for sample in await SCENARIOS[name](target, random.Random(f"{run} {name} {number}"), sizes):
                    samples.setdefault(sample.measure, {}).setdefault(target.name, []).append(sample)
    return samples


async def run_bench(
    url: str,
    token: str | None,
    peers: list[str],
    peer_model: str | None,
    scenarios: list[str],
    rounds: int,
    sizes: Sizes,
    json_path: Path | None,
) -> None:
    if unknown := set(scenarios) - set(SCENARIOS):
        raise BenchError(f"--scenario: expected one of {', '.join(SCENARIOS)}, got {min(unknown)!r}")
    if json_path and (json_path.is_dir() or not json_path.parent.is_dir()):
        raise BenchError(f"--json: cannot write {json_path}")
    async with httpx.AsyncClient(timeout=TIMEOUT_SECONDS, trust_env=False) as http:
        ours = Native(url, token, http)
        server = await ours.describe()
        targets: list[Target] = [ours, *(Peer(peer, peer_model or server["model"], http) for peer in peers)]
        names = scenarios or list(SCENARIOS)
        sizes = await calibrate(ours, sizes) if "long" in names else sizes
        measures = report.summarise(await _measure(targets, names, rounds, sizes, Console(stderr=True)))
    console = Console()
    console.width = console.width if console.is_terminal else 140
    console.print(report.table(measures))
    if json_path:
        json_path.write_text(json.dumps({"format": 1, "server": server, "measures": measures}, indent=1) + "\n")
