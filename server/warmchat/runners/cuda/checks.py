"""Switches each fast part on only if it agrees with transformers, on the device that will run it."""

import itertools
import logging
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from warmchat.cache.hybrid import MIN_SLOTS
from warmchat.cache.types import StatePlan
from warmchat.errors import Unsuitable, first_line
from warmchat.runners.hf.pool import PAGE
from warmchat.runners.interface import Accelerated, Segment
from warmchat.runners.probe import probe_tokens, relative_errors
from warmchat.sampling.edits import LogitEdits
from warmchat.sampling.params import SamplingParams
from warmchat.sampling.sampler import SampleRequest

log = logging.getLogger(__name__)

LONGEST = 600  # more tokens than any graph takes, and long enough for split keys
SCORED = 8  # of a step's last tokens
# The sizes of the steps after the prompt, in groups that take one path through the kernels. The last run by themselves.
EXTEND, DRAFTS, DECODES, LONE_DECODES = [20], [3], [1, 1, 1], [1, 1, 1]
SAMPLINGS = [
    SamplingParams(logprobs=2),
    SamplingParams(1.0, seed=-1),
    SamplingParams(0.8, top_k=5, seed=2),
    SamplingParams(1.5, top_p=0.7, seed=3),
    SamplingParams(2.0, min_p=0.2, seed=4, logprobs=0),
]


def check_length(*limits: int | None) -> int:
    """How many `probe_tokens` the checks need logits for. They stay within each of these lengths."""
    return min(LONGEST, *(limit or LONGEST for limit in limits))


def check_logits(runner: Accelerated, expected: NDArray[np.float32], tolerance: float) -> None:
    """A prompt, a short extend, a check of draft tokens, and decoding, beside a sequence on interleaved pages."""
    length, pages = len(expected), -(-len(expected) // PAGE)
    runner.open_cache(4 * pages * PAGE * runner.token_bytes + 2 * MIN_SLOTS * runner.state_bytes)
    tokens = probe_tokens(runner.vocabulary, length)
    sequences = [(tokens[::-1], range(0, 2 * pages, 2)), (tokens, range(2 * pages - 1, 0, -2))]
    groups = [EXTEND, DRAFTS, DECODES, LONE_DECODES]
    while sum(itertools.chain(*groups)) >= length:
        del groups[0]
    start = 0
    for sizes in [[length - sum(itertools.chain(*groups))], *groups]:
        errors = []
        for size in sizes:
            end, scored = start + size, min(SCORED, size)
            batch = [
                Segment(own[start:end], start, table, scored, states=StatePlan(slot, {end: slot}))
                for slot, (own, table) in enumerate(sequences)
            ]
            rows = runner.submit(batch[1:] if sizes is LONE_DECODES else batch).collect()[-scored:]
            errors.append(relative_errors(rows, expected[end - scored : end]))
            start = end
        if not (error := float(np.median(np.concatenate(errors)))) <= tolerance:
            raise Unsuitable(f"its logits differ from transformers' by {error:.1%}")


def check_sampling(runner: Accelerated, rows: NDArray[np.float32]) -> None:
    output = runner.upload_logits(rows)
    rows = output.collect()  # as they were rounded on the way
    likely = np.unique(rows.argmax(1)).astype(np.int32)
    amounts, allowed = np.ones(len(likely), np.float32), np.full(rows.shape[1] // 8 + 1, 0b11101101, np.uint8)
    edits = LogitEdits(likely, amounts, likely, 1.3, likely, 2 * amounts, allowed)
    kinds = itertools.cycle(itertools.product(SAMPLINGS, (None, lambda: edits)))
    draws = [SampleRequest(sampling, index, edit) for index, (sampling, edit) in enumerate(next(kinds) for _ in rows)]
    for row, draw, pick in zip(rows, draws, output.sample(draws).collect(), strict=True):
        choice, right = pick(), draw.choose(row)
        if choice.token != right.token or abs((choice.logprob or 0) - (right.logprob or 0)) > 1e-3:
            raise Unsuitable("it chose other tokens than the host does")


def warn_of_failure(part: str, error: Exception) -> None:
    log.warning("The fast part %r failed its check, and is switched off: %s", part, first_line(error))


def switch_on_parts(
    runner: Accelerated, expected: NDArray[np.float32], tolerance: float, unwanted: Collection[str]
) -> None:
    """Add graphs and sampling to a runner whose forward pass has been checked."""
    for part in ("graphs", "sampling") if runner.parts["attention"] else ("sampling",):
        if part in unwanted:
            continue
        try:
            runner.switch(part, True)
            if part == "graphs":
                check_logits(runner, expected, tolerance)
            else:
                check_sampling(runner, expected[-2 * len(SAMPLINGS) :])
        except Exception as error:  # a driver, compiler or kernel can fail in any way
            warn_of_failure(part, error)
            runner.switch(part, False)
