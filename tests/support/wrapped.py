"""Tiny random Gemma 3 and Mistral 3 checkpoints, in which an image model wraps the text model."""

import re

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.models import SIZES
from tests.support.tokenizers import byte_level, for_transformers

TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {
    "gemma3": {"head_dim": 32, "sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
    "mistral3": {"model_type": "mistral", "head_dim": 32, "sliding_window": None},
}


def as_published(name):
    name = re.sub(r"^model\.language_model\.", "language_model.model.", name)
    return re.sub(r"^lm_head\.", "language_model.lm_head.", name).removeprefix("model.")


def save_wrapped_model(folder, family, tied=True, rename=as_published, text=None, **outer):
    """Write a checkpoint whose tensors are named by `rename`, and return transformers' whole model."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family,
        text_config=SIZES | TEXT[family] | (text or {}),
        vision_config=TOWER | {"image_size": 32, "patch_size": 8},
        image_token_index=339,
        tie_word_embeddings=tied,
        **outer,
    )
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.1) if parameter.ndim > 1 else parameter.add_(torch.randn_like(parameter) * 0.2)
    config.save_pretrained(folder)
    tensors = {rename(name): parameter.detach() for name, parameter in model.named_parameters()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for_transformers(byte_level()).save_pretrained(folder)
    return model
