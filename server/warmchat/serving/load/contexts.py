"""Chooses the context that a model is served with."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from warmchat.errors import StartupError

if TYPE_CHECKING:
    from warmchat.models.checkpoint import Checkpoint

DEFAULT_CONTEXT = 4096  # for a model whose config states none


@dataclass(frozen=True)
class Contexts:
    """The lengths that a model's files give."""

    model: str
    usual: int
    longest: int | None

    @classmethod
    def of(cls, checkpoint: "Checkpoint") -> "Contexts":
        # T5 defaults to its trained length. It accepts more, but its encoder runs in one step that blocks other turns.
        trained = getattr(checkpoint.config, "n_positions", None)
        usual = checkpoint.container.default_context or checkpoint.context or trained or DEFAULT_CONTEXT
        return cls(checkpoint.name, usual, checkpoint.context)

    def choose(self, requested: int | None, *, is_limit: bool) -> int:
        """One that is longer than the model's own is refused, or with `is_limit` cut to that."""
        context = requested or self.usual
        if self.longest and context > self.longest:
            if is_limit or not requested:
                return self.longest
            raise StartupError(f"--context {context} is more than the {self.longest} tokens of {self.model}")
        return context
