"""Medians, spread and ratios."""

import statistics
from typing import Any

from rich.table import Table
from rich.text import Text

from warmchat.bench.scenarios import Sample

Samples = dict[str, dict[str, list[Sample]]]  # by measure, then by server with ours first


def _summary(samples: list[Sample]) -> dict[str, Any]:
    values = [sample.value for sample in samples if sample.value is not None]
    summary = {"median": statistics.median(values), "min": min(values), "max": max(values)} if values else {}
    return summary | {"rounds": [{"value": sample.value, **sample.tokens} for sample in samples]}


def summarise(samples: Samples) -> list[dict[str, Any]]:
    """A peer's `ratio` is above 1 when warmchat is the faster."""
    measures = []
    for measure, by_server in samples.items():
        unit = next(iter(by_server.values()))[0].unit
        servers = {server: _summary(own) for server, own in by_server.items()}
        ours, *peers = servers.values()
        for peer in peers:
            if "median" in ours and "median" in peer:
                ratio = ours["median"] / peer["median"]
                peer["ratio"] = 1 / ratio if unit == "ms" else ratio
        measures.append({"measure": measure, "unit": unit, "servers": servers})
    return measures


def table(measures: list[dict[str, Any]]) -> Table:
    rows = Table("measure", "server", "median", "range", "warmchat is", box=None)
    for measure in measures:
        for index, (server, result) in enumerate(measure["servers"].items()):
            cells = ["reply too short", ""]
            if "median" in result:
                cells = [f"{result['median']:.1f} {measure['unit']}", f"{result['min']:.1f} to {result['max']:.1f}"]
            ratio = f"{result['ratio']:.2f}x as fast" if "ratio" in result else ""
            rows.add_row("" if index else measure["measure"], Text(server), *cells, ratio)
    return rows
