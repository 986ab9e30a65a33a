"""How the slow stages of a start report their progress."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # stage, done, total (0 when unknown)
