"""Builds the fused runner for a checkpoint, and checks it."""

from pathlib import Path

from warmchat.models.checkpoint import Checkpoint, Progress
from warmchat.runners.cpu.packed_weights import load_packed
from warmchat.runners.cpu.runner import FusedRunner
from warmchat.runners.interface import Runner
from warmchat.runners.probe import PROBE_LENGTH, closed_on_failure, probe


def load_fused_runner(
    checkpoint: Checkpoint, context: int, threads: int, cache_dir: Path, progress: Progress
) -> Runner:
    packed = load_packed(checkpoint, cache_dir, progress)
    progress("Preparing kernels", 0, 0)
    runner = FusedRunner(packed, max(context, PROBE_LENGTH), threads)
    with closed_on_failure(runner):
        probe(runner, packed.small["probe_logits"])
    return runner
