"""Finds the tensors of a mixture of experts, which checkpoints store under other names than transformers runs them."""

import itertools
from collections.abc import Callable, Collection

import numpy as np
import torch
from numpy.typing import NDArray

from warmchat.models.spec.feed_forward import ExpertsSpec

GATE_UP, UP, DOWN = "gate_up_proj", "up_proj", "down_proj"  # as [expert, output, input], but see `is_transposed`
GRANITE_NAMES = {
    "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
    f"block_sparse_moe.experts.{GATE_UP}": "block_sparse_moe.input_linear.weight",
    f"block_sparse_moe.experts.{DOWN}": "block_sparse_moe.output_linear.weight",
}
# What each expert's matrices may be called, where they are stored one by one.
PARTS: dict[str, list[tuple[str, ...]]] = {
    GATE_UP: [("gate_proj", "up_proj"), ("w1", "w3")],
    UP: [("up_proj",)],
    DOWN: [("down_proj",), ("w2",)],
}


def first_parameter(experts: ExpertsSpec) -> str:
    return GATE_UP if experts.is_gated else UP


def gates_first(tensor: torch.Tensor) -> torch.Tensor:
    """Reorder the second axis, on which gate and up outputs take turns."""
    return torch.cat([tensor[:, 0::2], tensor[:, 1::2]], dim=1)


def rows_with_gates_first(experts: int, outputs: int) -> NDArray[np.int64]:
    """The same, for a matrix that has the experts' outputs end to end."""
    return gates_first(torch.arange(experts * outputs).view(experts, outputs)).flatten().numpy()


def as_matrix(name: str, tensor: torch.Tensor, *, is_transposed: bool) -> torch.Tensor:
    """The experts' outputs end to end, each one's gate first. Any other matrix is left as it is."""
    if is_transposed and tensor.ndim == 3:
        tensor = gates_first(tensor.mT) if name.endswith(GATE_UP) else tensor.mT
    return tensor.flatten(0, -2)


def as_parameter(name: str, matrix: torch.Tensor, shape: tuple[int, ...], *, is_transposed: bool) -> torch.Tensor:
    """Undoes `as_matrix`."""
    if not (is_transposed and len(shape) == 3):
        return matrix.reshape(shape)
    outputs = matrix.reshape(shape[0], -1, shape[1])
    if name.endswith(GATE_UP):
        outputs = outputs.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return outputs.mT


def in_shape(tensor: torch.Tensor, shape: tuple[int, ...] | None) -> torch.Tensor:
    """Qwen3-VL's experts are published as [expert, input, output]. As in transformers, only their shape tells."""
    return tensor.mT if tensor.ndim == 3 and shape == tensor.mT.shape != tensor.shape else tensor


def assemble(name: str, stored: Collection[str], read: Callable[[str], torch.Tensor]) -> torch.Tensor | None:
    """The parameter `name`, if the `stored` tensors hold it under an older name, or one expert at a time."""
    for ending, older in GRANITE_NAMES.items():
        if name.endswith(ending) and (renamed := name.removesuffix(ending) + older) in stored:
            return read(renamed)
    experts = [torch.cat([read(each) for each in names]) for names in part_names(name, stored)]
    return torch.stack(experts) if experts else None


def part_names(name: str, stored: Collection[str]) -> list[list[str]]:
    """For each expert, the `stored` matrices that make its part of the parameter `name`."""
    module, _, parameter = name.rpartition(".")
    parts = next((each for each in PARTS.get(parameter, ()) if f"{module}.0.{each[0]}.weight" in stored), None)
    if parts is None:
        return []
    each_expert = ([f"{module}.{index}.{part}.weight" for part in parts] for index in itertools.count())
    return list(itertools.takewhile(lambda names: names[0] in stored, each_expert))
