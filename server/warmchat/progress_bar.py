"""Shows a model's load in the terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn


@contextmanager
def progress_bar(console: Console) -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function that takes a stage, done and total. Without a terminal, each new stage is printed."""
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    bar = Progress(*columns, TimeElapsedColumn(), console=console, transient=True, disable=not console.is_terminal)

    def show(stage: str, done: int, total: int) -> None:
        stage = "".join(filter(str.isprintable, stage))  # it may hold a file's name
        if [task.description for task in bar.tasks] != [stage]:
            for task in bar.task_ids:
                bar.remove_task(task)
            if not console.is_terminal:
                console.out(f"{stage}...", highlight=False)
            bar.add_task(stage, total=None)
        bar.update(bar.task_ids[0], completed=done, total=total or None)

    with bar:
        yield show
