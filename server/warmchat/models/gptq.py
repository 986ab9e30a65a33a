"""Loads GPTQ checkpoints, through the libraries of the `gptq` extra."""

import copy
import importlib
import logging
import os
import warnings
from importlib.util import find_spec
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from warmchat.errors import StartupError, first_line
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.memory import free_host_memory
from warmchat.models.pretrained import load_pretrained

log = logging.getLogger(__name__)

LIBRARIES = ("gptqmodel", "optimum")
INSTALL = "pip install 'warmchat[gptq]'"
KERNEL = "gptq_torch"  # the other backends need a compiler or a download, or cover only some schemes


def is_gptq(checkpoint: Checkpoint) -> bool:
    """Raises for a checkpoint that is quantised in a way that cannot be loaded."""
    config = checkpoint.config
    if not (quantisation := getattr(config, "quantization_config", None)):
        return False
    method = quantisation.get("quant_method", "an unnamed method")
    if method != "gptq":
        raise StartupError(f"{checkpoint.name} is quantised with {method}: use a GPTQ or an unquantised checkpoint")
    if config.is_encoder_decoder or checkpoint.has_vision:
        raise StartupError(f"{checkpoint.name} is a GPTQ checkpoint, which works only for decoder models of plain text")
    return True


def _import_quietly(name: str) -> None:
    if not all(map(find_spec, LIBRARIES)):
        raise StartupError(f"{name} is a GPTQ checkpoint, which needs an extra: {INSTALL}")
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
    _import_quietly(checkpoint.name)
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
        if size <= free_host_memory() // 2:
            _dequantize(layers, model)
        else:
            log.warning(
                "The weights stay quantised, which is slow on a CPU: in %s they need %dMB", precision, size >> 20
            )
    return model
