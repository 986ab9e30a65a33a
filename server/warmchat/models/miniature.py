"""A narrow copy of a model, with random weights, on which a wrong window or RoPE table shows at once.

On the real weights such a fault appears only after thousands of tokens, and may hide in the noise of quantising. The
miniature keeps the config's layers, head size and RoPE parameters. Its window is short, its attention is sharp, and
its weights are exact in any float type, so a few dozen tokens and a tight tolerance are enough.
"""

import copy
import math
from functools import cached_property
from typing import Any

import torch

from warmchat.models.families import model_spec
from warmchat.models.reference import model_without_weights
from warmchat.models.spec import ModelSpec

HEADS, WIDTH, WINDOW = 2, 64, 12


class Miniature:
    """It can be read like a `Checkpoint`. Only a config that has a `ModelSpec` has a miniature."""

    def __init__(self, full_config: Any) -> None:
        self._full_config = full_config

    @cached_property
    def config(self) -> Any:
        config = copy.deepcopy(self._full_config)
        if getattr(config, "head_dim", None):
            config.hidden_size = WIDTH
        else:
            config.hidden_size = config.hidden_size // config.num_attention_heads * HEADS
        config.num_attention_heads, config.num_key_value_heads = HEADS, 1
        config.vocab_size = config.intermediate_size = config.shared_intermediate_size = WIDTH
        config.pad_token_id, config.tie_word_embeddings = None, False
        vars(config).pop("quantization_config", None)
        if getattr(config, "sliding_window", None):
            config.sliding_window = WINDOW
        return config

    @cached_property
    def spec(self) -> ModelSpec:
        return model_spec(self.config)

    @cached_property
    def tensor_files(self) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(0)
        return {
            name: self._random_tensor(name, parameter.shape, generator)
            for name, parameter in model_without_weights(self.config).named_parameters()
        }

    def tensor(self, name: str) -> torch.Tensor:
        return self.tensor_files[name]

    stored = tensor

    def torch_model(self) -> Any:
        model = model_without_weights(self.config)
        model.load_state_dict(self.tensor_files, assign=True)
        return model

    def _random_tensor(self, name: str, shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
        spec = self.spec
        if len(shape) == 1:
            mean = 0 if name.endswith(".bias") else 1 - spec.norm_offset
            return mean + 0.2 * torch.randn(shape, generator=generator)
        attention = spec.layers[0].attention
        spread = shape[1] ** -0.5  # outputs are then as large as inputs
        if name.startswith(spec.embeddings):
            spread = 1 / (spec.embedding_scale * spec.input_scale)
        elif name.removesuffix(".weight").endswith(attention.qkv):
            spread /= (attention.scale**2 * spec.head_size) ** 0.25  # scores then have a spread of 1
        signs = 2 * torch.randint(2, shape, generator=generator) - 1
        return signs.float() * 2.0 ** round(math.log2(spread))
