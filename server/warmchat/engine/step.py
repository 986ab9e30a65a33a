"""Turns a plan into a runner's batch, submits it, and splits the output among its sequences."""

from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from warmchat.cache.interface import Cache
from warmchat.cache.types import Allocation, StatePlan
from warmchat.engine.prefetch import PrefetchChunk
from warmchat.engine.scheduler import Plan
from warmchat.engine.sequence import Sequence
from warmchat.runners.interface import (
    Accelerated,
    HiddenState,
    LazySample,
    Runner,
    Samples,
    Segment,
    StepOutput,
)
from warmchat.sampling.params import LogitsRow


@dataclass(slots=True)
class Step:
    """The input of one forward pass."""

    plan: Plan  # in the scheduler's order, which is kept if the step is retried
    batch: Plan  # reordered: the runner samples the first logits, so the sequences that it samples for go first
    chunks: list[PrefetchChunk]  # last in the batch
    segments: list[Segment]
    logit_counts: list[int]  # rows of logits, for each entry of `batch`
    runner_sampled: int  # how many entries of `batch` the runner samples for
    overlap_depth: int = 0  # steps since the last one that went through the scheduler

    @property
    def is_plain_decode(self) -> bool:
        """Whether each sequence has one token in and one out, sampled by the runner, and there is nothing else."""
        if self.chunks or self.runner_sampled < len(self.plan):
            return False
        return all(len(segment.tokens) == 1 and segment.logits == 1 for segment in self.segments)


class Outcome(NamedTuple):
    """One sequence's part of a step's output. It has logits or picks, never both."""

    sequence: Sequence
    extended: int  # tokens that the plan gave it, not counting draft tokens
    logits: list[LogitsRow]
    picks: list[LazySample]
    hidden: list[HiddenState]  # behind each row of logits, if the runner has a draft head


class StepResult(NamedTuple):
    outcomes: list[Outcome]
    chunk_logits: list[list[LogitsRow]]  # for each prefetch chunk


@dataclass(slots=True)
class SubmittedStep:
    step: Step
    output: StepOutput
    samples: Samples | None = None

    def sample(self) -> None:
        """Call it once the step before has been applied, as logits processors need the reply so far."""
        step = self.step
        sampled = zip(step.batch[: step.runner_sampled], step.logit_counts, strict=False)
        if draws := [sequence.draw(row) for (sequence, _), count in sampled for row in range(count)]:
            self.samples = self.output.sample(draws)

    def collect(self) -> StepResult:
        """Wait for the device. Logits come to the host only if the runner has not sampled from them."""
        step = self.step
        picks = self.samples.collect() if self.samples else []
        chunk_counts = [chunk.segment.logits for chunk in step.chunks]
        is_all_sampled = bool(picks) and len(picks) == sum(step.logit_counts) + sum(chunk_counts)
        logits_left = iter(() if is_all_sampled else self.output.collect(len(picks)))
        picks_left = iter(picks)
        hidden_left = iter(self.output.hidden)
        outcomes = []
        for index, ((sequence, extended), count) in enumerate(zip(step.batch, step.logit_counts, strict=True)):
            hidden = list(islice(hidden_left, count))
            if index < step.runner_sampled:
                outcomes.append(Outcome(sequence, extended, [], list(islice(picks_left, count)), hidden))
            else:
                outcomes.append(Outcome(sequence, extended, list(islice(logits_left, count)), [], hidden))
        return StepResult(outcomes, [list(islice(logits_left, count)) for count in chunk_counts])


def build_step(cache: Cache, plan: Plan, chunks: list[PrefetchChunk]) -> Step:
    on_runner: Plan = []
    on_host: Plan = []
    for sequence, count in plan:
        (on_host if sequence.needs_host_logits else on_runner).append((sequence, count))
    batch = on_runner + on_host
    segments: list[Segment] = []
    logit_counts = []
    for sequence, count in batch:
        own = _beam_segments(cache, sequence) if sequence.beam_count else [_segment(cache, sequence, count)]
        segments += own
        logit_counts.append(sum(segment.logits for segment in own))
    segments += [chunk.segment for chunk in chunks]
    return Step(plan, batch, chunks, segments, logit_counts, len(on_runner))


def submit(runner: Runner, step: Step) -> SubmittedStep:
    return SubmittedStep(step, runner.submit(step.segments))


def submit_overlapped(runner: Accelerated, cache: Cache, previous: SubmittedStep) -> SubmittedStep:
    """Submit the step after `previous`, which must be a plain decode that is sampled but has not been collected.

    The host has not seen the tokens that `previous` samples, so the runner puts them in place of the dummy ids here.
    """
    segments = []
    for sequence, _ in previous.step.batch:
        allocation, start = sequence.allocation, len(sequence.tokens)
        assert allocation
        allocation.rewinds_to = start  # `previous` may end the reply, and the next turn then resumes from that state
        states = cache.plan_states(allocation, sequence.tokens, range(start, start + 1))
        allocation.rewinds_to = None
        segments.append(_reply_segment(sequence, 0, start, allocation, states))
    step = replace(previous.step, segments=segments, overlap_depth=previous.step.overlap_depth + 1)
    return SubmittedStep(step, runner.submit(segments, previous.samples))


def _segment(cache: Cache, sequence: Sequence, count: int) -> Segment:
    """The sequence's next `count` tokens, followed by its scheduled draft tokens."""
    assert sequence.allocation
    start, end = sequence.computed, sequence.computed + count
    states = cache.plan_states(sequence.allocation, sequence.tokens, range(start, end), sequence.draft.scheduled)
    if states:
        sequence.draft.scheduled = max(states.targets) - end
    drafted, leaves = sequence.draft.in_batch, [end + index for index in sequence.draft.leaves]
    tokens = sequence.tokens[start:end] + drafted
    logits = 1 + len(drafted) if count == sequence.pending else 0
    if sequence.scoring:  # a token is scored by the logits of the position before it
        logits = max(logits, end - (sequence.scoring.position - 1))
    pages, variant = sequence.allocation.pages, sequence.rope_variant
    segment = Segment(tokens, start, pages, logits, variant, sequence.prompt_length, states=states, leaves=leaves)
    if placeholders := sequence.request.placeholders:
        placeholders.fill(segment)
    return segment


def _beam_segments(cache: Cache, sequence: Sequence) -> list[Segment]:
    assert sequence.search
    start, segments = sequence.computed, []
    for beam in sequence.search.running:
        states = cache.plan_states(beam.allocation, sequence.tokens, range(start, start + 1))
        segments.append(_reply_segment(sequence, beam.tokens[-1], start, beam.allocation, states))
    return segments


def _reply_segment(
    sequence: Sequence, token: int, start: int, allocation: Allocation, states: StatePlan | None
) -> Segment:
    variant, offset = sequence.rope_variant, sequence.rope_offset
    return Segment([token], start, allocation.pages, 1, variant, rope_offset=offset, states=states)
