"""Loads a checkpoint as a transformers model."""

import copy
from contextlib import suppress
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import GenerationConfig

from warmchat.errors import StartupError, first_line
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.files.folder import weight_files
from warmchat.models.reference.text_only import causal_lm_class
from warmchat.models.weights.experts import in_shape


def load_pretrained(auto_class: Any, checkpoint: Checkpoint, device: str, precision: str) -> Any:
    dtype = getattr(torch, precision)
    options = {"dtype": dtype, "output_loading_info": True, "generation_config": _generation_config(checkpoint)}
    try:
        if checkpoint.is_wrapped or checkpoint.lora or checkpoint.quantisation:
            # Given the folder, transformers would load the vision tower, and apply the adapter again if PEFT is there.
            config, tensors = copy.deepcopy(checkpoint.config), _state_dict(checkpoint, dtype)
            vars(config).pop("quantization_config", None)  # the tensors are dequantised
            model_class = checkpoint.skeleton.model_class
            model, report = model_class.from_pretrained(None, config=config, state_dict=tensors, **options)
        else:
            model, report = auto_class.from_pretrained(checkpoint.folder, trust_remote_code=False, **options)
        if report["missing_keys"]:  # transformers would fill them with random numbers
            raise ValueError(f"its weights lack {min(report['missing_keys'])}")
        return model.to(device).eval()
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        raise StartupError(f"cannot load {checkpoint.name}: {first_line(error)}") from error


def load_causal_lm(checkpoint: Checkpoint, device: str, precision: str) -> Any:
    return load_pretrained(causal_lm_class(checkpoint.config), checkpoint, device, precision)


def _state_dict(checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Only merged or dequantised tensors take memory. The others are mapped until transformers converts them."""

    def converted(name: str) -> torch.Tensor:
        tensor = checkpoint.tensor(name)
        return tensor.to(dtype) if tensor.is_floating_point() else tensor  # a float would round a hash's constants

    if checkpoint.quantisation:
        return {name: converted(name) for name in checkpoint.tensor_files}
    merged = checkpoint.lora.patches if checkpoint.lora else {}
    mapped = {path: load_file(path) for path in weight_files(checkpoint.folder)}
    shapes = checkpoint.skeleton.shapes
    # One stored tensor may be listed twice: under its own name, and under the full name that the adapter uses.
    merged_sources = {checkpoint.tensor_files[name] for name in merged}
    return {
        name: converted(name) if name in merged else in_shape(mapped[path][key], shapes.get(name))
        for name, (path, key) in checkpoint.tensor_files.items()
        if name in merged or (path, key) not in merged_sources
    }


def _generation_config(checkpoint: Checkpoint) -> Any:
    """Only an encoder-decoder runner reads it. transformers refuses values in it that the server has no use for."""
    if not checkpoint.config.is_encoder_decoder:
        return GenerationConfig()
    with suppress(OSError, ValueError, TypeError):
        return GenerationConfig.from_pretrained(checkpoint.folder)
    return GenerationConfig.from_model_config(checkpoint.config)
