"""Finds the tensors of a mixture of experts, which checkpoints store under other names than transformers runs them."""

import itertools
from collections.abc import Callable, Collection

import torch

GATE_UP, DOWN = "gate_up_proj", "down_proj"  # as [expert, output, input]
GRANITE_NAMES = {
    "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
    f"block_sparse_moe.experts.{GATE_UP}": "block_sparse_moe.input_linear.weight",
    f"block_sparse_moe.experts.{DOWN}": "block_sparse_moe.output_linear.weight",
}
PARTS = {GATE_UP: ("gate_proj", "up_proj"), DOWN: ("down_proj",)}


def assemble(name: str, stored: Collection[str], read: Callable[[str], torch.Tensor]) -> torch.Tensor | None:
    """The parameter `name`, if the `stored` tensors hold it under an older name, or one expert at a time."""
    for ending, older in GRANITE_NAMES.items():
        if name.endswith(ending) and (renamed := name.removesuffix(ending) + older) in stored:
            return read(renamed)
    module, _, parameter = name.rpartition(".")
    if parameter not in PARTS:
        return None
    each_expert = ([f"{module}.{index}.{part}.weight" for part in PARTS[parameter]] for index in itertools.count())
    present = itertools.takewhile(lambda names: names[0] in stored, each_expert)
    experts = [torch.cat([read(each) for each in names]) for names in present]
    return torch.stack(experts) if experts else None
