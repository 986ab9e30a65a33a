"""Gives a runner its draft head: the one that `--draft-model` names, or under `auto` the model's own."""

import logging
from dataclasses import replace

from warmchat.errors import StartupError, Unsuitable, first_line
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.draft_heads.find import own_head
from warmchat.models.draft_heads.weights import HeadWeights
from warmchat.models.progress import Progress
from warmchat.models.spec.draft_head import MtpSpec
from warmchat.models.weights.gguf.file import reading
from warmchat.runners.cpu.loading import add_draft_head
from warmchat.runners.cpu.runner import FusedRunner
from warmchat.runners.interface import Runner, fast_parts
from warmchat.serving.load.memory_plan import MemoryPlan
from warmchat.serving.load.plan import check_fit
from warmchat.serving.load.weight_memory import BYTES_PER_PARAMETER
from warmchat.serving.local_model import LoadedHead
from warmchat.settings import Settings

log = logging.getLogger(__name__)


def load_head(
    named: HeadWeights | None,
    target: Checkpoint,
    runner: Runner,
    plan: MemoryPlan,
    settings: Settings,
    progress: Progress,
) -> LoadedHead | None:
    """A named head that cannot be used raises `StartupError`. The model goes on without one of its own that cannot."""
    takes_head = isinstance(runner, FusedRunner) or fast_parts(runner).get("layers")
    if named:
        if not takes_head:
            needed = "the fused CPU runner, or on CUDA the fast part 'layers'"
            raise StartupError(f"--draft-model: {named.name} is a draft head, which needs {needed}")
        return _load(named, runner, plan, settings, progress)
    if settings.draft_model != "auto" or not takes_head:
        return None
    try:
        weights = own_head(target, progress)
        return _load(weights, runner, plan, settings, progress) if weights else None
    except (StartupError, Unsuitable) as error:
        log.warning("The draft head of %s is not used: %s", target.name, first_line(error))
        return None


def _load(weights: HeadWeights, runner: Runner, plan: MemoryPlan, settings: Settings, progress: Progress) -> LoadedHead:
    spec = weights.spec
    shared = spec.vocabulary * spec.hidden if isinstance(spec.draft_head, MtpSpec) else 0
    precision = "int8" if isinstance(runner, FusedRunner) else runner.precision
    size = int((spec.matrix_values - shared) * BYTES_PER_PARAMETER[precision])
    check_fit(replace(plan, head=size))
    with reading(weights.name):
        if isinstance(runner, FusedRunner):
            head = add_draft_head(runner, weights, settings.cache_dir, progress)
        else:
            from warmchat.runners.cuda.loading import add_cuda_draft_head  # here, as it needs Triton

            head = add_cuda_draft_head(runner, weights, progress)
    assert spec.draft_head
    return LoadedHead(weights.name, head, size, spec.draft_head.target_hidden)
