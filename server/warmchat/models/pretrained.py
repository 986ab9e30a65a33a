"""Loads a checkpoint through whichever of transformers' classes its family needs."""

import copy
import re
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from warmchat.errors import StartupError, first_line
from warmchat.models.checkpoint import TEXT_PREFIX, Checkpoint


def load_pretrained(auto_class: Any, checkpoint: Checkpoint, device: str, precision: str, **options: Any) -> Any:
    try:
        model, report = auto_class.from_pretrained(
            checkpoint.folder,
            dtype=getattr(torch, precision),
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
        if report["missing_keys"]:  # transformers would fill them with random numbers
            raise ValueError(f"its weights lack {min(report['missing_keys'])}")
        return model.to(device).eval()
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        raise StartupError(f"cannot load {checkpoint.name}: {first_line(error)}") from error


def load_causal_lm(checkpoint: Checkpoint, device: str, precision: str) -> Any:
    text_only = {"config": copy.deepcopy(checkpoint.config), "key_mapping": {re.escape(TEXT_PREFIX): "model."}}
    options = text_only if checkpoint.has_vision else {}
    return load_pretrained(AutoModelForCausalLM, checkpoint, device, precision, **options)
