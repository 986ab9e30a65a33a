"""How a `ModelSpec` names the matrices that make some values, and the rows of them that do."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Rows:
    """Some outputs of a projection whose outputs repeat a pattern, such as a query and then a gate for each head."""

    module: str
    period: int
    spans: tuple[tuple[int, int], ...]  # each gives its range of every period, before the next span does

    def indices(self, outputs: int) -> list[int]:
        periods = range(0, outputs - self.period + 1, self.period)
        return [start + row for span in self.spans for start in periods for row in range(*span)]


Source = str | Rows  # a whole projection, or some of its outputs


def module_of(source: Source) -> str:
    return source if isinstance(source, str) else source.module


class Projected(NamedTuple):
    """Values that one or more projections make from the same input."""

    sources: tuple[Source, ...]  # their outputs are joined
    outputs: int
    is_exact: bool = False  # its weights are too few to be worth quantising, and decide much
