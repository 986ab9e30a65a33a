"""Draws `warmchat bench --scenario turns --json` for the README: `python -m tests.measure.chart IN OUT.svg`."""

import json
import math
import re
import sys
from pathlib import Path

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 760, 300, 56, 590, 40, 256
MOST_GRID_LINES = 6
COLOURS = {"the quickest peer": "#5b7896", "warmchat": "#d98a3d", "warmchat, typed": "#bd450a"}


def read_series(path):
    series = {name: {} for name in COLOURS}
    for measure in json.loads(Path(path).read_text())["measures"]:
        if found := re.fullmatch(r"first token of turn (\d+), (not )?typed", measure["measure"]):
            ours, *peers = (result["median"] for result in measure["servers"].values())
            series["warmchat" if found[2] else "warmchat, typed"][int(found[1])] = ours
            if peers:
                series["the quickest peer"][int(found[1])] = min(peers)
    return {name: points for name, points in series.items() if points}


def draw(series):
    turns = max(max(points) for points in series.values())
    slowest = max(max(points.values()) for points in series.values())
    grid = next(step for step in (100, 200, 500, 1000, 2000, 5000, 10_000) if slowest <= step * MOST_GRID_LINES)
    highest = math.ceil(slowest / grid) * grid

    def x(turn):
        return round(LEFT + (RIGHT - LEFT) * (turn - 1) / (turns - 1), 1)

    def y(milliseconds):
        return round(BOTTOM - (BOTTOM - TOP) * milliseconds / highest, 1)

    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" style="font: 13px sans-serif">'
    yield f'<rect width="{WIDTH}" height="{HEIGHT}" rx="8" fill="#fffefc"/>'
    yield '<text x="16" y="22" font-weight="bold">Milliseconds to the first token</text>'
    for level in range(0, highest + 1, grid):
        yield f'<path d="M{LEFT} {y(level)}H{RIGHT}" stroke="#e2ddd3"/>'
        yield f'<text x="{LEFT - 10}" y="{y(level) + 4}" text-anchor="end">{level}</text>'
    for turn in range(1, turns + 1):
        yield f'<text x="{x(turn)}" y="{BOTTOM + 19}" text-anchor="middle">{turn}</text>'
    yield f'<text x="{(LEFT + RIGHT) // 2}" y="{HEIGHT - 8}" text-anchor="middle">turn</text>'
    for name, points in series.items():
        colour = COLOURS[name]
        line = " ".join(f"{x(turn)},{y(value)}" for turn, value in sorted(points.items()))
        yield f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2.5"/>'
        yield f'<text x="{RIGHT + 10}" y="{y(points[turns]) + 4}" fill="{colour}" font-weight="bold">{name}</text>'
    yield "</svg>\n"


if __name__ == "__main__":
    Path(sys.argv[2]).write_text("\n".join(draw(read_series(sys.argv[1]))))
