"""transformers' own float32 forward pass, against which the fast runners are checked."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM

ReadTensor = Callable[[str], torch.Tensor]


def model_without_weights(config: Any) -> Any:
    """Its parameters are on the meta device. Buffers that follow from the config, such as RoPE's, are real."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=torch.float32, attn_implementation="eager"
        )
    for module in model.modules():
        if buffers := dict(module.named_buffers(recurse=False)):
            for name, buffer in buffers.items():
                setattr(module, name, torch.empty_like(buffer, device="cpu"))
            model._init_weights(module)
    return model.eval()


def streamed_model(config: Any, read_tensor: ReadTensor) -> Any:
    """Only one module's weights are in memory at a time, so a large model needs little."""
    model = model_without_weights(config)
    for prefix, module in model.named_modules():
        # A mixer reads its convolution's weights without calling it.
        user = model.get_submodule(prefix.rpartition(".")[0]) if isinstance(module, torch.nn.Conv1d) else module
        _load_weights_for_each_call(user, module, prefix, read_tensor)
    return model


def reference_logits(
    config: Any, read_tensor: ReadTensor, tokens: Sequence[int], positions: Sequence[int]
) -> NDArray[np.float32]:
    """A row for each token."""
    model = streamed_model(config, read_tensor)
    inputs = torch.tensor([tokens])
    with torch.no_grad():
        # Without a mask, transformers would take a gap in the positions for the start of another sequence.
        output = model(
            inputs, attention_mask=torch.ones_like(inputs), position_ids=torch.tensor([positions]), use_cache=False
        )
    logits: NDArray[np.float32] = output.logits[0].numpy()
    return logits


def _load_weights_for_each_call(
    user: torch.nn.Module, module: torch.nn.Module, prefix: str, read_tensor: ReadTensor
) -> None:
    empty = dict(module.named_parameters(recurse=False))

    def load(*_: object) -> None:
        for name in empty:
            setattr(module, name, torch.nn.Parameter(read_tensor(f"{prefix}.{name}"), requires_grad=False))

    def unload(*_: object) -> None:
        for name, parameter in empty.items():
            setattr(module, name, parameter)

    user.register_forward_pre_hook(load)
    user.register_forward_hook(unload)
