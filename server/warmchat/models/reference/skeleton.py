"""The names and shapes of a model's parameters, worked out from its config with no weights."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D


@dataclass(frozen=True)
class Skeleton:
    model_class: Any
    shapes: dict[str, tuple[int, ...]]
    buffers: dict[str, tuple[int, ...]]  # those that a checkpoint stores
    tied: dict[str, str]  # each further name of a shared parameter, with its first name
    linear: frozenset[str]  # the weights of linear layers
    transposed: frozenset[str]  # those among them that are stored as [inputs, outputs], as GPT-2's are
    experts: frozenset[str]  # the matrices of modules that follow transformers' experts interface
    routers: frozenset[str]  # the linear layers' weights that lie directly beside such a module
    tables: frozenset[str]  # of embeddings
    embedding: str  # the token embedding table
    head: str

    @property
    def parameters(self) -> int:
        return sum(self.size(name) for name in self.shapes if name not in self.tied)

    def size(self, name: str) -> int:
        return math.prod(self.shapes[name])


def build_skeleton(auto_class: Any, config: Any, rename: Callable[[str], str | None]) -> Skeleton:
    """Build the model on the meta device, where it takes no memory. `rename` maps its parameters' names to ours."""
    with torch.device("meta"):
        model = auto_class.from_config(
            copy.deepcopy(config), dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
        )
    parameters = {rename(name) or name: value for name, value in model.named_parameters(remove_duplicate=False)}
    first_names = {id(value): name for name, value in reversed(parameters.items())}
    weight_names = {module: rename(f"{name}.weight") or name for name, module in model.named_modules()}
    stored = set(model.state_dict())
    linear = frozenset(name for module, name in weight_names.items() if isinstance(module, torch.nn.Linear | Conv1D))
    mixtures = {name.rpartition(".")[0] for module, name in weight_names.items() if hasattr(module, "has_gate")}
    blocks = {name.rpartition(".")[0] for name in mixtures}
    return Skeleton(
        model_class=type(model),
        shapes={name: tuple(value.shape) for name, value in parameters.items()},
        buffers={name: tuple(value.shape) for name, value in model.named_buffers() if name in stored},
        tied={name: first_names[id(value)] for name, value in parameters.items() if first_names[id(value)] != name},
        linear=linear,
        transposed=frozenset(name for module, name in weight_names.items() if isinstance(module, Conv1D)),
        experts=frozenset(
            name for name, value in parameters.items() if value.ndim == 3 and name.rpartition(".")[0] in mixtures
        ),
        routers=frozenset(name for name in linear if name.rsplit(".", 2)[0] in blocks),
        tables=frozenset(name for module, name in weight_names.items() if isinstance(module, torch.nn.Embedding)),
        embedding=weight_names.get(model.get_input_embeddings(), ""),
        head=weight_names.get(model.get_output_embeddings(), ""),
    )
