"""One submitted batch, and the tokens that come of it."""

import itertools
from collections.abc import Callable
from functools import partial

from warmchat.engine.reading import Chunk
from warmchat.engine.scheduler import Plan
from warmchat.engine.sequence import Sequence
from warmchat.runners.choices import Choice
from warmchat.runners.interface import Accelerated, Choices, Runner, Segment
from warmchat.runners.sampling import NOT_FINITE, Row, choose

Pick = Callable[[], Choice]  # on the host, a row after a wrong guess is never sampled


def _segment(sequence: Sequence, count: int) -> Segment:
    assert sequence.lease
    guesses = [guess.token for guess in sequence.draft[: sequence.checked]]
    tokens = sequence.tokens[sequence.computed : sequence.computed + count] + guesses
    logits = 1 + len(guesses) if count == sequence.pending else 0
    return Segment(tokens, sequence.computed, sequence.lease.pages, logits, sequence.regime, sequence.prompt_length)


def _chosen(choice: Choice | None) -> Choice:
    if choice is None:
        raise FloatingPointError(NOT_FINITE)
    return choice


class Step:
    def __init__(self, runner: Runner, plan: Plan, chunks: list[Chunk], after: "Step | None" = None) -> None:
        """With `after`, which has not been collected, each sequence is extended by the token that it will get there."""
        self.plan, self.chunks = plan, chunks
        self.ahead: int = after.ahead + 1 if after else 0  # steps since the last one that was planned
        fast = runner if isinstance(runner, Accelerated) and runner.parts["sampling"] else None
        if after and fast:
            own = [Segment([0], len(each.tokens), each.lease.pages) for each, _ in plan if each.lease]
            self._logits = fast.submit(own, after._choices)
        else:
            own = [_segment(sequence, count) for sequence, count in plan]
            self._logits = runner.submit([*own, *(chunk.segment for chunk in chunks)])
        self._counts = [segment.logits for segment in own]
        self._draws = [
            (sequence.sampling, sequence.generated + bool(after) + index)
            for (sequence, _), count in zip(plan, self._counts, strict=True)
            for index in range(count)
        ]
        self._choices: Choices | None = fast.choose(self._logits, self._draws) if fast and self._draws else None
        only_decodes = not chunks and all(len(segment.tokens) == segment.logits == 1 for segment in own)
        self.can_be_followed = bool(fast and fast.parts["attention"] and only_decodes)

    def collect(self) -> tuple[list[list[Pick]], list[list[Row]]]:
        """For each sequence of the plan its tokens, and for each chunk its logits."""
        wanted = [chunk.segment.logits for chunk in self.chunks]
        picks: list[Pick]
        if self._choices:
            picks = [partial(_chosen, choice) for choice in self._choices.collect()]
            rest = iter(self._logits.collect(len(picks)) if any(wanted) else ())
        else:
            rest = iter(self._logits.collect())
            picks = [partial(choose, next(rest), *draw) for draw in self._draws]
        each = iter(picks)
        return [list(itertools.islice(each, count)) for count in self._counts], [
            list(itertools.islice(rest, count)) for count in wanted
        ]
