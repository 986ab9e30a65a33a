"""Prints a plain table, whose cells may hold any text."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len, set_cell_size

from warmchat.terminal_text import inert


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """No cell is wrapped or cut, so that a name can be copied."""
    lines = [[inert(" ".join(cell.splitlines())) for cell in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(set_cell_size, line, widths)).rstrip().encode(errors="replace").decode())
