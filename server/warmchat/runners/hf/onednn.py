"""Runs a model's linear layers through oneDNN on x86 CPUs.

torch gives float32 products to MKL, which is up to twice as slow on AMD's CPUs. It already uses oneDNN for bfloat16,
but reorders the weights again in every call. The operators used here are private to torch, so pyproject.toml caps its
version.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

USUAL_TOKENS = 256  # oneDNN chooses the layout for a batch of this size


def use_onednn_linears(model: Any, *, reorder: bool) -> None:
    """With `reorder`, weights are replaced by copies in oneDNN's layout, which only their own layer can read."""
    if not (model.device.type == "cpu" and _is_supported(model.dtype)):
        return
    embeddings = model.get_input_embeddings().weight
    for module in model.modules():
        if type(module) not in (torch.nn.Linear, Conv1D):
            continue
        weight = module.weight.data
        if type(module) is Conv1D:  # GPT-2's kind, stored as [inputs, outputs]
            weight = weight.T.contiguous()
            module.weight.data = weight.T
        elif reorder and module.weight is not embeddings:  # a tied head would be held twice
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_TOKENS)
            module.weight = torch.nn.Parameter(weight, requires_grad=False)
        module.forward = partial(_linear, weight, module.bias)


def _is_supported(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    if not inputs.numel():  # the head's input, in a step that wants no logits
        return inputs.new_empty((*inputs.shape[:-1], weight.shape[0]))
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs
