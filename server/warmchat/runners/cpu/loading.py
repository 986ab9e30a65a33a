"""Builds the fused runner for a checkpoint, and checks it."""

from functools import partial
from pathlib import Path

from warmchat.models.checkpoint import Checkpoint
from warmchat.models.miniature import Miniature
from warmchat.models.progress import Progress
from warmchat.models.reference import reference_logits
from warmchat.runners.cpu.packed_weights import load_packed
from warmchat.runners.cpu.runner import FusedRunner
from warmchat.runners.cpu.support import fused_spec
from warmchat.runners.interface import Runner
from warmchat.runners.probe import (
    closed_on_failure,
    miniature_logits,
    probe,
    probe_length,
    probe_miniature,
    probe_tokens,
)


def load_fused_runner(checkpoint: Checkpoint, threads: int, cache_dir: Path, progress: Progress) -> Runner:
    """Raises `Unsuitable`. The miniature is checked first, as that takes no time and packing may take minutes."""
    spec = fused_spec(checkpoint.config)
    progress("Preparing kernels", 0, 0)
    _check_miniature(checkpoint, cache_dir)
    tokens = probe_tokens(spec.vocabulary, probe_length(spec.max_positions, spec.long_rope_after))
    expected = partial(reference_logits, checkpoint.config, checkpoint.tensor, tokens, range(len(tokens)))
    packed = load_packed(checkpoint, checkpoint.fingerprint, spec, expected, cache_dir, progress)
    runner = FusedRunner(packed, threads)
    with closed_on_failure(runner):
        probe(runner, packed.expected_logits)
    return runner


def _check_miniature(checkpoint: Checkpoint, cache_dir: Path) -> None:
    miniature, name = Miniature(checkpoint.config), f"{checkpoint.fingerprint}-miniature"
    expected = partial(miniature_logits, miniature)
    packed = load_packed(miniature, name, miniature.spec, expected, cache_dir, lambda *_: None)
    probe_miniature(FusedRunner(packed, threads=1), miniature.spec, packed.expected_logits)
