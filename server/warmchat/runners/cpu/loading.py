"""Builds the fused runner for a checkpoint, and checks it."""

from pathlib import Path
from typing import Literal

import numpy as np

from warmchat.models.checkpoint import Checkpoint
from warmchat.models.draft_heads.weights import HeadWeights
from warmchat.models.progress import Progress
from warmchat.models.reference.forward import ReadTensor, reference_logits
from warmchat.models.reference.miniature import Miniature
from warmchat.models.spec.model import ModelSpec
from warmchat.models.torch_threads import torch_threads
from warmchat.runners.choice import RunnerChoice
from warmchat.runners.cpu.draft_heads import vector_names
from warmchat.runners.cpu.kernels.layout import Floats
from warmchat.runners.cpu.packed_copies import MINIATURE, Label
from warmchat.runners.cpu.packed_model import PackedModel
from warmchat.runners.cpu.packed_weights import load_packed
from warmchat.runners.cpu.precompile import compiling_step, is_step_compiled
from warmchat.runners.cpu.quantising import Weights
from warmchat.runners.cpu.runner import FusedRunner
from warmchat.runners.cpu.support import check_covered, fused_spec
from warmchat.runners.interface import DraftHead, Runner
from warmchat.runners.miniature_probe import miniature_logits, probe_miniature
from warmchat.runners.probe import (
    QUANTISED_TOLERANCE,
    SENSITIVE_TOLERANCE,
    closed_on_failure,
    probe,
    probe_length,
    probe_tokens,
)


def load_fused_runner(choice: RunnerChoice, threads: int, cache_dir: Path, progress: Progress) -> Runner:
    """Raises `Unsuitable`. The miniature is checked first if it can be, as packing may take minutes."""
    spec = fused_spec(choice.checkpoint.config)
    progress("Preparing kernels", 0, 0)
    miniature = _pack_miniature(choice.checkpoint, cache_dir)
    if is_step_compiled():
        _check_miniature(miniature)
        packed = _pack(choice, spec, threads, cache_dir, progress)
    else:
        with compiling_step(miniature):
            # The compiler takes a core, and torch's threads would spin while they wait for the one that shares it.
            packed = _pack(choice, spec, max(1, threads - 1), cache_dir, progress)
            progress("Compiling kernels", 0, 0)
        _check_miniature(miniature)
    runner = FusedRunner(packed, choice.label, threads, choice.has_int8_kv)
    with closed_on_failure(runner):
        tolerance = QUANTISED_TOLERANCE if spec.is_dense else SENSITIVE_TOLERANCE
        probe(runner, packed.expected_logits, quantised_tolerance=tolerance)
    return runner


def add_draft_head(
    runner: FusedRunner,
    head: HeadWeights,
    cache_dir: Path,
    progress: Progress,
    floats_as: Literal["int8", "stored"] = "int8",
) -> DraftHead:
    """Raises `Unsuitable`. It is not checked against transformers, as a draft token cannot change a reply."""
    check_covered(head.spec)
    weights, label = Weights(head, head.spec, floats_as), Label(head.name, "draft head")
    packed = load_packed(
        weights, f"{head.fingerprint}head", lambda _: np.zeros(0, np.float32), cache_dir, progress, label
    )
    return runner.add_head(packed, {name: head.tensor(name).numpy() for name in vector_names(head.spec)})


def _weights(choice: RunnerChoice, spec: ModelSpec) -> Weights:
    if choice.precision == "int4":
        return Weights(choice.checkpoint, spec, "int4")
    # Quantise the head that GPTQ and its like leave in floats, or reading it would take as long as many layers.
    has_float_head = hasattr(choice.checkpoint.config, "quantization_config")
    return Weights(choice.checkpoint, spec, "int8" if choice.precision == "int8" or has_float_head else "stored")


def _pack(
    choice: RunnerChoice, spec: ModelSpec, check_threads: int, cache_dir: Path, progress: Progress
) -> PackedModel:
    checkpoint, config = choice.checkpoint, choice.checkpoint.config
    tokens = probe_tokens(spec.vocabulary, probe_length(spec.max_positions, spec.long_rope_after))

    def expected_logits(read_tensor: ReadTensor) -> Floats:
        read_rows = checkpoint.table_rows
        head_rows = None if choice.precision == "int4" else read_rows  # int4 is checked with its quantised head
        with torch_threads(check_threads):
            return reference_logits(
                config, read_tensor, tokens, range(len(tokens)), read_rows, read_head_rows=head_rows
            )

    label = Label(checkpoint.name, choice.label)
    return load_packed(_weights(choice, spec), checkpoint.fingerprint, expected_logits, cache_dir, progress, label)


def _pack_miniature(checkpoint: Checkpoint, cache_dir: Path) -> PackedModel:
    miniature, name = Miniature(checkpoint.config), f"{checkpoint.fingerprint}{MINIATURE}"
    weights = Weights(miniature, miniature.spec, "stored")
    return load_packed(weights, name, lambda _: miniature_logits(miniature), cache_dir, lambda *_: None)


def _check_miniature(packed: PackedModel) -> None:
    probe_miniature(FusedRunner(packed, "float32", threads=1), packed.spec, packed.expected_logits)
