"""Estimates the memory that a model's weights take once they are loaded."""

import torch

from warmchat.models.checkpoint import Checkpoint
from warmchat.models.files import folder as files
from warmchat.models.quantise.int4 import int4_bytes
from warmchat.models.spec.families import optional_spec
from warmchat.models.spec.feed_forward import LAYER_INPUT_TABLE
from warmchat.runners.choice import AS_STORED, FLOAT_FILES, FUSED_PRECISIONS, RunnerChoice

BYTES_PER_PARAMETER = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1.03}  # the last has scales too
PACKING_BYTES = 6  # for each value of the tensor that is being packed: as it is stored, and in float32
HEADROOM = 1.1  # for activations and the smallest useful KV cache
ENCODER_HEADROOM = 1.2  # for activations


def needed_bytes(choice: RunnerChoice) -> int:
    """The least device memory in which a chat model runs."""
    checkpoint = choice.checkpoint
    stays_quantised = choice.has_fused_layers and checkpoint.quantisation not in (None, *FLOAT_FILES)
    return int(HEADROOM * (checkpoint.gpu_bytes if stays_quantised else weight_bytes(checkpoint, choice.precision)))


def weight_bytes(checkpoint: Checkpoint, precision: str) -> int:
    """The memory that the loaded weights take. It is worked out from the config, so it needs no weight files."""
    skeleton = checkpoint.skeleton
    tables = {skeleton.embedding, f"{LAYER_INPUT_TABLE}.weight"} & skeleton.shapes.keys()
    packing = PACKING_BYTES * max(skeleton.size(name) for name in skeleton.shapes if name not in tables)
    if precision == AS_STORED:
        return max(checkpoint.stored_bytes, packing)
    parameters, width = skeleton.parameters, _bytes_per_parameter(checkpoint, precision)
    is_tied = skeleton.head in skeleton.tied
    if is_tied and checkpoint.lora and checkpoint.lora.unties_head:
        parameters, is_tied = parameters + skeleton.size(skeleton.head), False
    if precision in FUSED_PRECISIONS:
        on_disk = sum(map(skeleton.size, tables - {skeleton.embedding} if is_tied else tables))  # a tied head is held
        return int(max((parameters - on_disk) * width, packing))
    return int(parameters * width)


def _bytes_per_parameter(checkpoint: Checkpoint, precision: str) -> float:
    if precision == "int4" and (spec := optional_spec(checkpoint.config)):
        return int4_bytes(spec) / spec.matrix_values
    return BYTES_PER_PARAMETER[precision]


def conversion_bytes(choice: RunnerChoice) -> int:
    """The host memory that converting weights for a GPU takes. Those that need no converting go from mapped files."""
    if not choice.device.startswith("cuda") or choice.has_fused_layers:
        return 0
    checkpoint = choice.checkpoint
    is_ready = not checkpoint.quantisation and checkpoint.config.dtype in (None, getattr(torch, choice.precision))
    return 0 if is_ready else weight_bytes(checkpoint, choice.precision)


def encoder_bytes(checkpoint: Checkpoint) -> int:
    """The memory in which an embedding model runs. Its weights are held in float32."""
    widening = 2 if checkpoint.whole_config.dtype in (torch.float16, torch.bfloat16) else 1
    return int(ENCODER_HEADROOM * widening * sum(path.stat().st_size for path in files.weight_files(checkpoint.folder)))
