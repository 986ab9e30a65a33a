"""Medians, spread and ratios."""

import statistics
from typing import Any

from rich.table import Table
from rich.text import Text

from warmchat.bench.samples import Sample

DIGITS = {"requests/s": 2, "requests": 0}  # after the point, where that is not one

Samples = dict[str, dict[str, list[Sample]]]  # by measure, then by server


def _summary(samples: list[Sample]) -> dict[str, Any]:
    values = [sample.value for sample in samples if sample.value is not None]
    rounds = [{"value": sample.value, **sample.tokens} for sample in samples]
    if not values:
        return {"missing": samples[0].missing, "rounds": rounds}
    return {"median": statistics.median(values), "min": min(values), "max": max(values), "rounds": rounds}


def _ratio(ours: dict[str, Any], other: dict[str, Any], unit: str) -> dict[str, float]:
    """Above 1 when `ours` is the better."""
    if not (ours.get("median") and other.get("median")):
        return {}
    return {"ratio": other["median"] / ours["median"] if unit == "ms" else ours["median"] / other["median"]}


def summarise(samples: Samples, our_name: str) -> list[dict[str, Any]]:
    """A peer's `ratio` is warmchat's lead over it. warmchat's own is its lead over the measure's `baseline`."""
    measures = []
    for measure, unordered in samples.items():
        by_server = dict(sorted(unordered.items(), key=lambda item: item[0] != our_name))
        name, (first, *_) = next(iter(by_server.items()))
        servers = {server: _summary(own) for server, own in by_server.items()}
        ours, *peers = servers.values()
        for peer in peers if name == our_name and first.unit != "requests" else ():
            peer |= _ratio(ours, peer, first.unit)
        if first.baseline:
            ours |= _ratio(ours, _summary(samples[first.baseline][name]), first.unit) | {"baseline": first.baseline}
        measures.append({"measure": measure, "unit": first.unit, "servers": servers})
    return measures


def table(measures: list[dict[str, Any]]) -> Table:
    rows = Table("measure", "server", "median", "range", "warmchat is", box=None)
    for measure in measures:
        for index, (server, result) in enumerate(measure["servers"].items()):
            cells = [result.get("missing", ""), ""]
            if "median" in result:
                digits = DIGITS.get(measure["unit"], 1)
                median, least, most = (f"{result[name]:.{digits}f}" for name in ("median", "min", "max"))
                cells = [f"{median} {measure['unit']}", f"{least} to {most}"]
            comparison = (
                "the line above" if "baseline" in result else "as high" if measure["unit"] == "%" else "as fast"
            )
            ratio = f"{result['ratio']:.2f}x {comparison}" if "ratio" in result else ""
            rows.add_row("" if index else measure["measure"], Text(server), *cells, ratio)
    return rows
