"""Switches each fast part on only if it agrees with the reference path, on the device that will run it."""

import logging
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmchat.errors import Unsuitable, first_line
from warmchat.models.families import model_spec
from warmchat.runners.hf.pool import PAGE
from warmchat.runners.interface import FAST_PARTS, Accelerated, Segment
from warmchat.runners.probe import TOLERANCE, probe_tokens, relative_errors
from warmchat.sampling.params import SamplingParams
from warmchat.sampling.sampler import choose

log = logging.getLogger(__name__)

LONGEST = 300  # more tokens than any graph takes, and long enough for split keys
SAMPLINGS = [
    SamplingParams(logprobs=2),
    SamplingParams(1.0, seed=-1),
    SamplingParams(0.8, top_k=5, seed=2),
    SamplingParams(1.5, top_p=0.7, seed=3),
    SamplingParams(2.0, min_p=0.2, seed=4, logprobs=0),
]


def _exercise(runner: Accelerated, context: int) -> list[NDArray[np.float32]]:
    """A prompt, a short extend, a check of draft tokens, and decoding, for two sequences on interleaved pages."""
    length = min(LONGEST, context)
    pages = -(-length // PAGE)
    runner.open_cache(2 * pages * PAGE * runner.token_bytes)
    tokens = probe_tokens(runner.vocabulary, length)
    sequences = [(tokens, range(2 * pages - 1, 0, -2)), (tokens[::-1], range(0, 2 * pages, 2))]
    ends = sorted({max(1, length - back) for back in (25, 5, 2, 1, 0)})
    return [
        runner.submit([Segment(own[start:end], start, table, min(8, end - start)) for own, table in sequences])
        .collect()
        .copy()
        for start, end in zip([0, *ends], ends, strict=False)
    ]


def _check_logits(runner: Accelerated, context: int, expected: list[NDArray[np.float32]]) -> None:
    """Each step by itself, as each takes another path through the kernels."""
    for rows, right in zip(_exercise(runner, context), expected, strict=True):
        error = float(relative_errors(rows, right).mean())
        if not error <= TOLERANCE[runner.precision]:
            raise Unsuitable(f"its logits differ from the reference path's by {error:.1%}")


def _check_sampling(runner: Accelerated, rows: NDArray[np.float32]) -> None:
    draws = [(SAMPLINGS[index % len(SAMPLINGS)], index) for index in range(len(rows))]
    output = runner.upload_logits(rows)
    for row, draw, pick in zip(output.collect(), draws, output.sample(draws).collect(), strict=True):
        choice, right = pick(), choose(row, *draw)
        if choice.token != right.token or abs((choice.logprob or 0) - (right.logprob or 0)) > 1e-3:
            raise Unsuitable("it chose other tokens than the host does")


def _layers_obstacle(config: Any) -> str | None:
    try:
        if not model_spec(config).is_dense:
            return "the fused layers cover only plain attention and MLPs"
    except Unsuitable as error:
        return str(error)
    return "the checkpoint is quantised" if getattr(config, "quantization_config", None) else None


def switch_on_parts(runner: Accelerated, config: Any, context: int, unwanted: Collection[str]) -> None:
    expected = _exercise(runner, context)
    for part in FAST_PARTS:
        if part in unwanted or (part in ("layers", "graphs") and not runner.parts["attention"]):
            continue
        if part == "layers" and (obstacle := _layers_obstacle(config)):
            log.info("Running the model's own layers: %s", obstacle)
            continue
        try:
            runner.switch(part, True)
            if part in ("attention", "layers"):
                runner.check_positions()
            if part == "sampling":
                _check_sampling(runner, expected[0])
            else:
                _check_logits(runner, context, expected)
        except Exception as error:  # a driver, compiler or kernel can fail in any way
            log.warning("The fast part %r failed its check, and is switched off: %s", part, first_line(error))
            runner.switch(part, False)
    try:
        runner.warm_up()
    except Exception as error:
        if not runner.parts["attention"]:
            raise
        log.warning("The fast kernels failed on the largest step, and are switched off: %s", first_line(error))
        for part in ("attention", "layers", "graphs"):
            runner.switch(part, False)
