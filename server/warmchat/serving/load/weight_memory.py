"""Estimates the memory that a model's weights take once they are loaded."""

import torch

from warmchat.models.checkpoint import Checkpoint
from warmchat.models.files import folder as files
from warmchat.models.quantise.int4 import int4_bytes
from warmchat.models.spec.families import model_spec, optional_spec
from warmchat.models.spec.feed_forward import LAYER_INPUT_TABLE
from warmchat.runners.choice import AS_STORED, FLOAT_FILES, KERNEL_PRECISIONS, RunnerChoice
from warmchat.runners.hf.quantised.formats import matrix_bytes, matrix_names

BYTES_PER_PARAMETER = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1.03}  # the last has scales too
PACKING_BYTES = 6  # for each value of the tensor that is being packed: as it is stored, and in float32
HEADROOM = 1.1  # for activations and the smallest useful KV cache
ENCODER_HEADROOM = 1.2  # for activations
FUSED_ENCODER_HEADROOM = 1.35  # and for a copy in `int8`, which is checked against the floats


def needed_bytes(choice: RunnerChoice) -> int:
    """The least device memory in which a chat model runs."""
    checkpoint = choice.checkpoint
    if choice.has_fused_layers:
        size = _fused_layers_bytes(checkpoint, choice.precision)
    elif choice.uses_cpu_kernels and not choice.is_fused:
        size = _own_layers_bytes(checkpoint, choice.precision)
    else:
        size = weight_bytes(checkpoint, choice.precision)
    return int(HEADROOM * size)


def weight_bytes(checkpoint: Checkpoint, precision: str) -> int:
    """The memory that the loaded weights take. It is worked out from the config, so it needs no weight files."""
    skeleton = checkpoint.skeleton
    tables = ({skeleton.embedding} & skeleton.shapes.keys()) | _disk_tables(checkpoint)
    packing = PACKING_BYTES * max(skeleton.size(name) for name in skeleton.shapes if name not in tables)
    if precision == AS_STORED:
        return max(_stored_in_memory(checkpoint), packing)
    parameters, width = skeleton.parameters, _bytes_per_parameter(checkpoint, precision)
    is_tied = skeleton.head in skeleton.tied
    if is_tied and checkpoint.lora and checkpoint.lora.unties_head:
        parameters, is_tied = parameters + skeleton.size(skeleton.head), False
    if precision in KERNEL_PRECISIONS:
        on_disk = sum(map(skeleton.size, tables - {skeleton.embedding} if is_tied else tables))  # a tied head is held
        return int(max((parameters - on_disk) * width, packing))
    return int(parameters * width)


def _disk_tables(checkpoint: Checkpoint) -> set[str]:
    spec = optional_spec(checkpoint.config)
    return {f"{table}.weight" for table in spec.disk_tables} if spec else set()


def _stored_in_memory(checkpoint: Checkpoint) -> int:
    return checkpoint.stored_bytes - sum(map(checkpoint.reader.table_bytes, _disk_tables(checkpoint)))


def _fused_layers_bytes(checkpoint: Checkpoint, precision: str) -> int:
    """On a GPU. Only the n-gram tables stay in the files."""
    in_files = _disk_tables(checkpoint) - {f"{LAYER_INPUT_TABLE}.weight"}
    if checkpoint.quantisation not in (None, *FLOAT_FILES):
        held = checkpoint.gpu_bytes - sum(checkpoint.reader.table_bytes(name, on_gpu=True) for name in in_files)
        return held + _latent_widening(checkpoint, precision)
    in_files_values = sum(map(checkpoint.skeleton.size, in_files))
    return weight_bytes(checkpoint, precision) - int(in_files_values * BYTES_PER_PARAMETER[precision])


def _latent_widening(checkpoint: Checkpoint, precision: str) -> int:
    """What the matrices that expand latent attention's KV add, as the CUDA layers hold them in floats.

    They are taken to be stored at the checkpoint's average width, since the files may not have been downloaded.
    """
    spec, values = model_spec(checkpoint.config), 0
    for latent in (attention.latent for attention in spec.attentions if attention.latent):
        values += spec.heads * (latent.plain_size + latent.value_size) * latent.rank
    stored_width = checkpoint.gpu_bytes / checkpoint.skeleton.parameters
    return int(values * max(0, BYTES_PER_PARAMETER[precision] - stored_width))


def _own_layers_bytes(checkpoint: Checkpoint, precision: str) -> int:
    """On transformers' layers with the CPU's matmul. Matrices are packed in memory, the head first but for `int4`."""
    skeleton, matrices = checkpoint.skeleton, matrix_names(checkpoint.skeleton)
    floats = 4 * sum(map(skeleton.size, skeleton.shapes.keys() - matrices - skeleton.tables))
    tables = sum(map(skeleton.size, skeleton.tables - _disk_tables(checkpoint)))
    if precision == AS_STORED:  # a table's codes are unpacked into bytes, beside the packed head that it may be tied to
        held = floats + _stored_in_memory(checkpoint) + tables
    else:
        held = floats + matrix_bytes(skeleton, precision) + 2 * tables
    packed_late = matrices if precision == "int4" else matrices - {skeleton.head}
    first, late = (PACKING_BYTES * max(map(skeleton.size, names), default=0) for names in (matrices, packed_late))
    return max(floats + 2 * tables + first, held + late)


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


def encoder_bytes(checkpoint: Checkpoint, *, may_fuse: bool) -> int:
    """The memory in which an embedding model loads and runs. Its weights are read as float32, and may stay so."""
    widening = 2 if checkpoint.whole_config.dtype in (torch.float16, torch.bfloat16) else 1
    headroom = FUSED_ENCODER_HEADROOM if may_fuse else ENCODER_HEADROOM
    return int(headroom * widening * sum(path.stat().st_size for path in files.weight_files(checkpoint.folder)))
