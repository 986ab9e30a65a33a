"""The start of a reply, generated in idle time while its prompt is prepared but not yet sent."""

from dataclasses import dataclass, field

from warmchat.engine.sequence import Counts
from warmchat.engine.stopping import Reason
from warmchat.sampling.params import Choice, LogitsRow, SamplingParams
from warmchat.sampling.sampler import choose

MAX_TOKENS = 60  # fewer than a reply may run ahead of its consumer, so that it does not begin with a pause


@dataclass(slots=True, eq=False)
class HeadStart:
    """A `Listener` that only keeps the tokens. The engine's thread adds to it, and any thread may call `for_reply`."""

    prompt: list[int]
    logits: LogitsRow | None  # after the prompt; an outside engine gives none
    sampling: SamplingParams | None = None  # of `choices`
    processing: object = None  # what decided their logits processor, if they had one
    choices: list[Choice] = field(default_factory=list)

    def for_reply(self, prompt: list[int], sampling: SamplingParams, processing: object) -> list[Choice]:
        """The first tokens of a reply. Only the engine runs a logits processor, so with one there may be none."""
        if prompt != self.prompt:
            return []
        if (choices := self.choices[:]) and (sampling, processing) == (self.sampling, self.processing):
            return choices
        return [choose(self.logits, sampling, 0)] if processing is None and self.logits is not None else []

    def has_room(self) -> bool:
        return True

    def on_queued(self) -> None:
        pass

    def on_prefill(self, done: int, total: int) -> None:
        pass

    def on_prompt_token(self, position: int, choice: Choice) -> None:
        pass

    def on_token(self, choice: Choice) -> bool:
        self.choices.append(choice)
        return False

    def on_end(self, reason: Reason, counts: Counts, error: str | None) -> None:
        pass
