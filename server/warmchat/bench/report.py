"""Medians, spread and ratios."""

import statistics
from typing import Any

from rich.table import Table
from rich.text import Text

from warmchat.bench.samples import Sample

Samples = dict[str, dict[str, list[Sample]]]  # by measure, then by server with ours first


def _summary(samples: list[Sample]) -> dict[str, Any]:
    values = [sample.value for sample in samples if sample.value is not None]
    summary = {"median": statistics.median(values), "min": min(values), "max": max(values)} if values else {}
    return summary | {"rounds": [{"value": sample.value, **sample.tokens} for sample in samples]}


def _ratio(ours: dict[str, Any], other: dict[str, Any], unit: str) -> dict[str, float]:
    """Above 1 when `ours` is the better."""
    if not (ours.get("median") and other.get("median")):
        return {}
    return {"ratio": other["median"] / ours["median"] if unit == "ms" else ours["median"] / other["median"]}


def summarise(samples: Samples) -> list[dict[str, Any]]:
    """A peer's `ratio` is warmchat's lead over it. warmchat's own is its lead over the measure's `baseline`."""
    measures = []
    for measure, by_server in samples.items():
        name, (first, *_) = next(iter(by_server.items()))
        servers = {server: _summary(own) for server, own in by_server.items()}
        ours, *peers = servers.values()
        for peer in peers:
            peer |= _ratio(ours, peer, first.unit)
        if first.baseline:
            ours |= _ratio(ours, _summary(samples[first.baseline][name]), first.unit) | {"baseline": first.baseline}
        measures.append({"measure": measure, "unit": first.unit, "servers": servers})
    return measures


def table(measures: list[dict[str, Any]]) -> Table:
    rows = Table("measure", "server", "median", "range", "warmchat is", box=None)
    for measure in measures:
        for index, (server, result) in enumerate(measure["servers"].items()):
            cells = ["reply too short", ""]
            if "median" in result:
                cells = [f"{result['median']:.1f} {measure['unit']}", f"{result['min']:.1f} to {result['max']:.1f}"]
            comparison = (
                "the line above" if "baseline" in result else "as high" if measure["unit"] == "%" else "as fast"
            )
            ratio = f"{result['ratio']:.2f}x {comparison}" if "ratio" in result else ""
            rows.add_row("" if index else measure["measure"], Text(server), *cells, ratio)
    return rows
