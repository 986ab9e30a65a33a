"""Divides a slot of recurrent state among the blocks that keep something in it."""

from dataclasses import dataclass

ALIGNMENT = 4  # floats: 16 bytes, or Triton would compile variants


@dataclass(slots=True)
class StateLayout:
    floats: int = 0

    def take(self, floats: int) -> int:
        """Where the new part begins."""
        start = self.floats
        self.floats += -(-floats // ALIGNMENT) * ALIGNMENT
        return start
