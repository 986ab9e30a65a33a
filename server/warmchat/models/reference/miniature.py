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

from warmchat.models.reference.forward import model_without_weights
from warmchat.models.spec.families import model_spec
from warmchat.models.spec.model import ModelSpec
from warmchat.models.spec.projections import module_of
from warmchat.models.weights.disk_table import LookUpRows

WIDTH, WINDOW = 64, 12
SMALL_SIZES = {
    # Every expert is chosen, as rounding could otherwise turn a close choice and fail the check.
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 3),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), 3),
    **dict.fromkeys(("moe_shared_expert_intermediate_size", "vocab_size_per_layer_input"), WIDTH),
    **dict.fromkeys(("n_group", "topk_group", "n_groups", "eos_token_id"), 1),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "hc_lowrank", "ngram_vocab_size_base"), WIDTH),
    "mamba_num_heads": 4,
    "ssm_state_size": 32,
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), WIDTH),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "mamba_d_state"), 32),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_n_groups": 1,
    "mamba_n_heads": 2,
}


class Miniature:
    """It can be read like a `Checkpoint`. Only a config that has a `ModelSpec` has a miniature."""

    def __init__(self, full_config: Any) -> None:
        self._full_config = full_config

    @cached_property
    def config(self) -> Any:
        config = copy.deepcopy(self._full_config)
        fields = config.to_dict()
        if by_layer := fields.get("per_layer_config"):  # Gemma 4, whose layers keep their head sizes
            sizes = {layer: {"head_dim": own["head_dim"]} for layer, own in by_layer.items() if "head_dim" in own}
            config = type(config)(**fields | {"per_layer_config": sizes})
        head_size = model_spec(config).head_size
        heads = 2 if head_size % (WIDTH // 2) == 0 else 4  # so that they fill whole blocks of inputs
        config.hidden_size = WIDTH if by_layer or getattr(config, "head_dim", None) else head_size * heads
        config.num_attention_heads = heads
        config.num_key_value_heads = heads if hasattr(config, "kv_lora_rank") else 1
        config.vocab_size = config.intermediate_size = config.shared_intermediate_size = WIDTH
        for name, size in SMALL_SIZES.items():
            if getattr(config, name, None):
                setattr(config, name, size)
        if hasattr(config, "mamba_n_heads"):
            config.mamba_d_head = config.mamba_expand * config.hidden_size // config.mamba_n_heads
        if hasattr(config, "indexer_budget"):  # likewise, the indexer chooses every token
            config.indexer_budget = WIDTH * config.indexer_compress_ratio
        if hasattr(config, "ple_embed_dim"):
            config.ple_embed_dim = WIDTH * (config.ngram_size - 1) * config.heads_per_ngram
        config.block_auto_adjust_ff_dim = False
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
            name: self._random_tensor(name, parameter.shape, generator) if parameter.is_floating_point() else parameter
            for name, parameter in model_without_weights(self.config).state_dict().items()
        }

    def tensor(self, name: str) -> torch.Tensor:
        return self.tensor_files[name]

    stored = tensor

    def table_rows(self, name: str, rows: slice) -> torch.Tensor:
        return self.tensor_files[name][rows]

    def open_table(self, name: str) -> LookUpRows:
        return lambda rows: self.tensor_files[name][rows].numpy()

    def torch_model(self) -> Any:
        model = model_without_weights(self.config)
        model.load_state_dict(self.tensor_files, assign=True)
        return model

    def _random_tensor(self, name: str, shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
        spec = self.spec
        attention = spec.attentions[0]
        if len(shape) == 1:
            mean = 0 if name.endswith(".bias") else 1 - spec.norm_offset
            values = mean + 0.2 * torch.randn(shape, generator=generator)
            if name.endswith("A_log"):  # a slow decay, so that a state holds many tokens
                return values - 4
            norms = attention.qk_norms
            is_unscaled_query = attention.scale == 1 and norms and name.endswith(f"{norms[0]}.weight")
            return values * shape[0] ** -0.5 if is_unscaled_query else values
        spread = shape[-1] ** -0.5  # outputs are then as large as inputs
        if name.startswith(spec.embeddings):
            spread = 1 / (spec.embedding_scale * spec.input_scale)
        elif name.removesuffix(".weight").endswith(tuple(map(module_of, attention.qkv))):
            spread /= (attention.scale**2 * spec.head_size) ** 0.25  # scores then have a spread of 1
        signs = 2 * torch.randint(2, shape, generator=generator) - 1
        return signs.float() * 2.0 ** round(math.log2(spread))
