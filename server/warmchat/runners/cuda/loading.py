"""Builds the CUDA runners, and checks them. Importing this needs Triton."""

import logging
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from warmchat.cache.types import StatePlan
from warmchat.errors import Unsuitable, first_line
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.draft_heads.weights import HeadWeights
from warmchat.models.progress import Progress
from warmchat.models.reference.forward import reference_logits
from warmchat.models.reference.miniature import Miniature
from warmchat.models.spec.draft_head import MtpSpec
from warmchat.models.spec.families import model_spec, optional_spec
from warmchat.models.spec.model import ModelSpec
from warmchat.models.weights.experts import PARTS, as_parameter
from warmchat.runners.cuda.checks import check_length, check_logits, switch_on_parts, warn_of_failure
from warmchat.runners.cuda.fused.draft_heads import AssistantHead, MtpHead
from warmchat.runners.cuda.fused.model import FusedModel
from warmchat.runners.cuda.fused.runner import FusedCudaRunner
from warmchat.runners.cuda.fused.weights import Weights
from warmchat.runners.cuda.indexer_check import check_indexer
from warmchat.runners.cuda.packed import PackedCudaRunner
from warmchat.runners.hf.torch_model import device_errors
from warmchat.runners.interface import Accelerated, DeviceLost, DraftHead, HeadInput, Runner, Segment
from warmchat.runners.miniature_probe import check_miniature, miniature_logits, probe_miniature
from warmchat.runners.probe import SENSITIVE_TOLERANCE, TOLERANCE, probe_tokens

log = logging.getLogger(__name__)


def load_fused_cuda_runner(
    checkpoint: Checkpoint, device: str, precision: str, without: Collection[str], progress: Progress
) -> FusedCudaRunner:
    """Raises if `attention` or `layers` fails. transformers runs first, while the device's memory is still free."""
    spec, place = model_spec(checkpoint.config), torch.empty(0, device=device).device
    progress("Preparing kernels", 0, 0)
    miniature = Miniature(checkpoint.config)
    small = FusedModel(Weights(miniature, miniature.spec, place, torch.float32), False, lambda *_: None)
    probe_miniature(FusedCudaRunner(small, device, "float32"), miniature.spec, miniature_logits(miniature))
    for indexer in {attention.indexer for attention in spec.attentions if attention.indexer}:
        check_indexer(indexer, place, getattr(torch, precision))
    progress("Checking weights", 0, 0)
    expected = _reference_logits(checkpoint, spec, place)

    is_tied = f"{spec.head}.weight" not in checkpoint.tensor_files and checkpoint.config.tie_word_embeddings
    model = FusedModel(Weights(checkpoint, spec, place, getattr(torch, precision)), is_tied, progress)
    runner, tolerance = FusedCudaRunner(model, device, precision), _tolerance(spec, precision)
    progress("Preparing kernels", 0, 0)
    check_logits(runner, expected, tolerance)
    switch_on_parts(runner, expected, tolerance, without)
    runner.warm_up()
    return runner


def add_cuda_draft_head(runner: Runner, head: HeadWeights, progress: Progress) -> DraftHead:
    """Raises `Unsuitable`, and the runner then works as before.

    The head's kernels are run once. It is not compared with transformers, as a draft token cannot change a reply.
    """
    assert isinstance(runner, FusedCudaRunner)
    model, kind = runner.model, MtpHead if isinstance(head.spec.draft_head, MtpSpec) else AssistantHead
    try:
        with device_errors(model.device):
            own = kind(Weights(head, head.spec, model.device, model.dtype), model, progress)
            drafts = runner.add_head(own, head.fingerprint)
            progress("Preparing kernels", 0, 0)
            output = runner.submit([Segment([0], 0, [0], states=StatePlan(0, {}))])
            output.collect()
            drafts.step([HeadInput(0, next(iter(output.hidden)), 1, 0, [0], 0)], runner.vocabulary)
            runner.warm_up()
    except DeviceLost:
        raise
    except Exception as error:  # a driver, compiler or kernel can fail in any way
        runner.remove_head()
        raise Unsuitable(first_line(error)) from error
    return drafts


def speed_up(runner: Accelerated, config: Any, expected: NDArray[np.float32], without: Collection[str]) -> None:
    """Switch on the parts that apply to transformers' own layers. `runner` has passed its check without any."""
    spec = optional_spec(config)
    tolerance = _tolerance(spec, runner.precision)
    if "attention" not in without:
        try:
            runner.switch("attention", True)
            if spec:
                check_miniature(config, lambda small: _with_our_attention(small, runner.device))
            check_logits(runner, expected, tolerance)
        except Exception as error:  # a driver, compiler or kernel can fail in any way
            warn_of_failure("attention", error)
            runner.switch("attention", False)
    switch_on_parts(runner, expected, tolerance, without)
    try:
        runner.warm_up()
    except Exception as error:
        if not runner.parts["attention"]:
            raise
        log.warning("The fast kernels failed on the largest step, and are switched off: %s", first_line(error))
        for part in ("attention", "graphs"):
            runner.switch(part, False)


def _with_our_attention(model: Any, device: str) -> PackedCudaRunner:
    runner = PackedCudaRunner(model.to(device), device, "float32")
    runner.switch("attention", True)
    return runner


def _tolerance(spec: ModelSpec | None, precision: str) -> float:
    is_sensitive = spec and not spec.is_dense and precision != "float32"
    return SENSITIVE_TOLERANCE if is_sensitive else TOLERANCE[precision]


def _reference_logits(checkpoint: Checkpoint, spec: ModelSpec, device: torch.device) -> NDArray[np.float32]:
    """Matrices are widened on the device, as the host would take minutes over a large model's."""

    def read_tensor(name: str) -> torch.Tensor:
        shape = checkpoint.skeleton.shapes.get(name, ())
        if name.rpartition(".")[2] not in PARTS and not (name.endswith(".weight") and len(shape) == 2):
            return checkpoint.tensor(name).to(device)
        stored = checkpoint.stored(name)
        matrix = stored.to(device).float() if isinstance(stored, torch.Tensor) else stored.dequantise(device)
        if matrix.ndim == len(shape):
            return matrix
        return as_parameter(name, matrix, shape, is_transposed=spec.has_transposed_experts)

    tokens = probe_tokens(spec.vocabulary, check_length(spec.max_positions, spec.long_rope_after))
    return reference_logits(checkpoint.config, read_tensor, tokens, range(len(tokens)), checkpoint.table_rows, device)
