"""Loads GPTQ checkpoints through the libraries of the `gptq` extra, where `prequantised` does not serve."""

import copy
import importlib
import logging
import os
import warnings
from importlib.util import find_spec
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from warmchat.errors import StartupError, Unsuitable, first_line
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.memory import free_host_memory
from warmchat.models.reference.pretrained import load_pretrained
from warmchat.models.spec.families import optional_spec
from warmchat.models.weights import fp8, mxfp4
from warmchat.models.weights.prequantised.scheme import GPTQ, read_scheme

log = logging.getLogger(__name__)

LIBRARIES = ("gptqmodel", "optimum")
INSTALL = "pip install 'warmchat[gptq]'"
ALTERNATIVES = "use a 4-bit GGUF, GPTQ, AWQ or compressed-tensors checkpoint, or an unquantised one"
KERNEL = "gptq_torch"  # the other backends need a compiler or a download, or cover only some schemes


def needs_gptq_extra(checkpoint: Checkpoint) -> bool:
    """Whether only the extra can read the weights. Raises if it is not installed, or if nothing can read them."""
    if not (settings := getattr(checkpoint.config, "quantization_config", None)):
        return False
    if mxfp4.is_used_by(checkpoint.config) or fp8.is_used_by(checkpoint.config):
        return False
    try:
        read_scheme(settings)
    except Unsuitable as error:
        problem = f"{checkpoint.name} is quantised with {error}"
        if not _suits_extra(checkpoint):
            raise StartupError(f"{problem}, which is not supported: {ALTERNATIVES}") from None
        if not _is_extra_installed():
            raise StartupError(f"{problem}, which needs an extra: {INSTALL}") from None
        return True
    return False


def can_stay_quantised(checkpoint: Checkpoint) -> bool:
    """Whether a runner on transformers' model code can keep the weights at their stored size."""
    return _suits_extra(checkpoint) and _is_extra_installed()


def uses_gptq_extra(checkpoint: Checkpoint, device: str, precision: str) -> bool:
    """Whether to load a transformers model with `load_gptq`, and not from dequantised tensors."""
    if needs_gptq_extra(checkpoint):
        return True
    if not can_stay_quantised(checkpoint):
        return False
    if device != "cpu" or not optional_spec(checkpoint.config):  # gptqmodel knows more families' layers
        return True
    return not _has_room_to_dequantise(checkpoint.skeleton.parameters * getattr(torch, precision).itemsize)


def _suits_extra(checkpoint: Checkpoint) -> bool:
    settings = getattr(checkpoint.config, "quantization_config", None)
    is_gptq = isinstance(settings, dict) and settings.get("quant_method") == GPTQ
    return is_gptq and not checkpoint.config.is_encoder_decoder and not checkpoint.has_vision


def _is_extra_installed() -> bool:
    return all(map(find_spec, LIBRARIES))


def _has_room_to_dequantise(size: int) -> bool:
    return size <= free_host_memory() // 2


def _import_quietly() -> None:
    variables = set(os.environ)
    try:
        importlib.import_module("logbar").LogBar.shared().setLevel(logging.ERROR)
        importlib.import_module("gptqmodel")
    except Exception as error:  # mismatched versions can raise any exception
        raise StartupError(f"cannot import gptqmodel ({first_line(error)}): try {INSTALL}") from error
    for variable in set(os.environ) - variables:  # gptqmodel's would renumber GPUs and change torch's allocator
        del os.environ[variable]


def _dequantize(layers: dict[str, Any], model: Any) -> None:
    for name, layer in layers.items():
        plain = torch.nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
        weight = layer.float().dequantize_weight().T.to(model.dtype).contiguous()
        plain.weight = torch.nn.Parameter(weight, requires_grad=False)
        if layer.bias is not None:
            plain.bias = torch.nn.Parameter(layer.bias.to(model.dtype), requires_grad=False)
        model.set_submodule(name, plain)


def load_gptq(checkpoint: Checkpoint, device: str, precision: str) -> Any:
    """The GPTQ kernel dequantises each layer in every step, so on a CPU with enough memory it is done once, here."""
    _import_quietly()
    torch.compiler.set_stance("force_eager")  # or the kernel needs a C++ compiler, and stalls on each new shape
    config = copy.deepcopy(checkpoint.whole_config)  # the quantiser finds its layers by their stored names
    config.quantization_config |= {"backend": KERNEL, "act_group_aware": False}  # the latter is only for quantising
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        model = load_pretrained(
            AutoModelForCausalLM, checkpoint, device, precision, config=config, device_map={"": device}
        )
    if device == "cpu":
        layers = {name: module for name, module in model.named_modules() if hasattr(module, "qweight")}
        size = sum(layer.in_features * layer.out_features for layer in layers.values()) * model.dtype.itemsize
        if _has_room_to_dequantise(size):
            _dequantize(layers, model)
        else:
            log.warning(
                "The weights stay quantised, which is slow on a CPU: in %s they need %dMB", precision, size >> 20
            )
    return model
