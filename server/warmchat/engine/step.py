"""One submitted batch, and what comes of it."""

import itertools
from typing import NamedTuple

from warmchat.engine.prefetch import Chunk
from warmchat.engine.scheduler import Plan
from warmchat.engine.sequence import Sequence
from warmchat.runners.interface import Accelerated, Pick, Runner, Samples, Segment
from warmchat.sampling.params import LogitsRow


class Outcome(NamedTuple):
    sequence: Sequence
    extended: int  # tokens of the plan
    rows: list[LogitsRow]  # its logits, unless the device has chosen from them
    chosen: list[Pick]


def _segments(sequence: Sequence, count: int) -> list[Segment]:
    assert sequence.allocation
    start, rope_variant, prompt_length = sequence.computed, sequence.rope_variant, sequence.prompt_length
    if sequence.search and sequence.beam_count:
        return [
            Segment(beam.tokens[-1:], start, beam.allocation.pages, 1, rope_variant) for beam in sequence.search.running
        ]
    guesses = [guess.token for guess in sequence.draft.tokens[: sequence.draft.scheduled]]
    tokens = sequence.tokens[start : start + count] + guesses
    logits = 1 + len(guesses) if count == sequence.pending else 0
    if sequence.scoring:
        logits = max(logits, start + count - (sequence.scoring.position - 1))
    tokens, embeddings = (
        sequence.request.placeholders.resolve(tokens) if sequence.request.placeholders else (tokens, {})
    )
    return [Segment(tokens, start, sequence.allocation.pages, logits, rope_variant, prompt_length, embeddings)]


class Step:
    def __init__(self, runner: Runner, plan: Plan, chunks: list[Chunk], after: "Step | None" = None) -> None:
        """With `after`, which has not been collected, each sequence is extended by the token that it will get there."""
        self.ahead: int = after.ahead + 1 if after else 0  # steps since the last one that was planned
        # The runner samples the first rows, so sequences that need no logits on the host go first.
        sampled = [entry for entry in plan if not entry[0].needs_host_logits]
        self.plan = plan = sampled + [entry for entry in plan if entry[0].needs_host_logits]
        fast = runner if isinstance(runner, Accelerated) and runner.can_overlap else None
        self.chunks = chunks
        if after and fast:
            own = [
                [Segment([0], len(each.tokens), each.allocation.pages, 1, each.rope_variant)]
                for each, _ in plan
                if each.allocation
            ]
            self._output = fast.submit([segment for (segment,) in own], after._samples)
        else:
            own = [_segments(sequence, count) for sequence, count in plan]
            self._output = runner.submit([*itertools.chain(*own), *(chunk.segment for chunk in chunks)])
        self._counts = [sum(segment.logits for segment in segments) for segments in own]
        self._sampled = len(sampled)
        draws = [
            (sequence.request.sampling, sequence.generated + bool(after) + index)
            for (sequence, _), count in zip(sampled, self._counts, strict=False)
            for index in range(count)
        ]
        self._samples: Samples | None = self._output.sample(draws) if draws else None
        only_decodes = not chunks and all(len(each[0].tokens) == each[0].logits == 1 for each in own)
        self.can_be_followed = bool(fast and only_decodes and sampled == plan)

    def collect(self) -> tuple[list[Outcome], list[list[LogitsRow]]]:
        """The outcome for each sequence of the plan, and the logits of each chunk."""
        wanted = [chunk.segment.logits for chunk in self.chunks]
        choices = self._samples.collect() if self._samples else []
        is_all_chosen = choices and len(choices) == sum(self._counts) + sum(wanted)
        rows, picks = iter(() if is_all_chosen else self._output.collect(len(choices))), iter(choices)
        outcomes = [
            Outcome(*entry, [], list(itertools.islice(picks, count)))
            if index < self._sampled
            else Outcome(*entry, list(itertools.islice(rows, count)), [])
            for index, (entry, count) in enumerate(zip(self.plan, self._counts, strict=True))
        ]
        return outcomes, [list(itertools.islice(rows, count)) for count in wanted]
