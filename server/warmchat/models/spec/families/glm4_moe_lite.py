"""GLM-4.7-Flash: DeepSeek-V3, with a list of its dense layers."""

from typing import Any

from warmchat.models.spec.families import _config as read
from warmchat.models.spec.families import deepseek_v3
from warmchat.models.spec.model import ModelSpec


def describe(config: Any) -> ModelSpec:
    attention = deepseek_v3.latent_attention(config, read.partial_rope(config))
    are_dense = [kind != "sparse" for kind in config.mlp_layer_types[: config.num_hidden_layers]]
    return deepseek_v3.with_attention(config, attention, are_dense)
