"""Builds a transformers model whose linear layers and experts multiply quantised weights."""

import weakref
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Parameter

from warmchat.models.checkpoint import Checkpoint
from warmchat.models.progress import Progress
from warmchat.models.quantise.quantised import QuantisedMatrix
from warmchat.models.reference.forward import model_without_weights
from warmchat.models.spec.families import optional_spec
from warmchat.runners.cpu.kernels.thread_pool import ThreadPool
from warmchat.runners.hf.internals import long_rope_limit, other_layer_kinds
from warmchat.runners.hf.quantised.calibration import measure_hessians
from warmchat.runners.hf.quantised.experts import run_experts
from warmchat.runners.hf.quantised.matmul import Matmul
from warmchat.runners.hf.quantised.matrices import Matrices
from warmchat.runners.hf.quantised.weight import Layer, Weight
from warmchat.runners.hf.torch_model import uncached_logits
from warmchat.runners.probe import QUANTISED_TOLERANCE, SENSITIVE_TOLERANCE, check_logits, probe_length, probe_tokens

HELD_AS_FLOATS = 2  # matrices at a time while the model runs on floats: a layer's experts take turns with two


def load_quantised_model(checkpoint: Checkpoint, precision: str, threads: int, progress: Progress) -> Any:
    """Raises `Unsuitable` unless it gives the logits that the same model gives on floats.

    Those floats are read for each use and then dropped, so the whole model is never held as floats.
    """
    progress("Loading weights", 0, 0)
    model, skeleton = _empty_model(checkpoint), checkpoint.skeleton
    matrices, pool = Matrices(checkpoint, model, precision), ThreadPool(threads)
    weakref.finalize(model, pool.close)
    weights = _fill(model, checkpoint, matrices)
    matmuls: dict[str, Matmul] = {}

    def pack(name: str) -> QuantisedMatrix:
        matrix = matrices.quantised(name)
        matmuls[name] = Matmul(matrix, matrices.experts_in(name), pool)
        progress("Packing weights", sum(map(skeleton.size, matmuls)), sum(map(skeleton.size, weights)))
        return matrix

    _read_with(weights, lru_cache(HELD_AS_FLOATS)(matrices.floats))
    if precision == "int4":
        matrices.hessians = measure_hessians(checkpoint, model, weights, progress)
        # Four bits move the logits so far that a fault could hide there, so the check runs on the rounded weights.
        _read_with(weights, lru_cache(HELD_AS_FLOATS)(lambda name: matrices.as_parameter(name, pack(name))))
    progress("Checking weights", 0, 0)
    length = probe_length(checkpoint.context, long_rope_limit(model.config))
    tokens = probe_tokens(model.config.get_text_config().vocab_size, length)
    expected = uncached_logits(model, tokens)

    _read_with(weights, cache(matrices.floats))  # a matrix that the model's code uses in another way is read once
    for name in sorted(weights, key=skeleton.size, reverse=True):  # the largest while most memory is free
        if name not in matmuls:
            pack(name)
        # The last hidden state of GPT-2 and others has outliers. The head has few rows, so this costs it little.
        weights[name].product = matmuls[name].with_outliers_apart if name == skeleton.head else matmuls[name]
    matrices.hessians = {}
    for module in {_owner(model, name)[0] for name in weights.keys() & skeleton.experts}:
        module.forward = partial(run_experts, module)
    if model._supports_sdpa:
        model.set_attn_implementation("sdpa")
    check_logits(uncached_logits(model, tokens), expected, quantised_tolerance(checkpoint))
    return model


def quantised_tolerance(checkpoint: Checkpoint) -> float:
    is_sensitive = checkpoint.skeleton.experts or other_layer_kinds(checkpoint.config)
    return SENSITIVE_TOLERANCE if is_sensitive else QUANTISED_TOLERANCE


def _empty_model(checkpoint: Checkpoint) -> Any:
    model = model_without_weights(checkpoint.config)
    # Some families fill a layer's buffers from a module above it. Both sides of the check would share a wrong buffer,
    # so any that is left unfilled is made to fail it.
    for buffer in filter(torch.is_floating_point, model.buffers()):
        buffer.fill_(torch.nan)
    model.initialize_weights()
    if checkpoint.skeleton.experts:
        model.set_experts_implementation("eager")  # the others would copy the floats of every token's experts
    return model


def _fill(model: Any, checkpoint: Checkpoint, matrices: Matrices) -> dict[str, Weight]:
    """Give the model its tensors. Returns those of the matrices, which cannot be read yet."""
    weights = {}
    for name, empty in model.state_dict().items():
        module, own_name = _owner(model, name)
        if name in matrices.names:
            weights[name] = Weight.of(empty.shape, is_transposed=matrices.is_transposed(name))
            setattr(module, own_name, weights[name])
        elif name in checkpoint.skeleton.tables:
            table = Weight.of(empty.shape)
            table.read, table.look_up = cache(partial(matrices.floats, name)), _open_table(name, checkpoint, matrices)
            setattr(module, own_name, table)
        else:
            value = matrices.as_read(name).to(empty.dtype)
            is_parameter = isinstance(getattr(module, own_name), Parameter)
            setattr(module, own_name, Parameter(value, requires_grad=False) if is_parameter else value)
    return weights


def _owner(model: Any, name: str) -> tuple[Any, str]:
    module, _, own_name = name.rpartition(".")
    return model.get_submodule(module), own_name


def _read_with(weights: dict[str, Weight], read: Callable[[str], Tensor]) -> None:
    for name, weight in weights.items():
        weight.read = partial(read, name)


def _open_table(name: str, checkpoint: Checkpoint, matrices: Matrices) -> Layer:
    """An embedding table is held as it is stored, but in 16 bits at most. The largest stay in the model's files."""
    spec = optional_spec(checkpoint.config)
    if spec and name.removesuffix(".weight") in spec.disk_tables:
        read_rows = checkpoint.open_table(name)
    elif quantised := matrices.as_stored(name):
        read_rows = partial(_dequantised_rows, quantised)
    else:
        table = matrices.as_read(name)
        table = table.half() if table.dtype == torch.float32 else table
        return lambda indices: table[indices].float()
    return lambda indices: torch.from_numpy(read_rows(indices.flatten().numpy())).reshape(*indices.shape, -1)


def _dequantised_rows(table: QuantisedMatrix, rows: NDArray[np.int64]) -> NDArray[np.float32]:
    return table.rows(rows).dequantise().numpy()
