"""Qwen4 with Qwen3.5's experts, and embeddings of n-grams in some layers."""

from dataclasses import replace
from typing import Any

from warmchat.models.spec.families import qwen3_5_moe_text, qwen4_text
from warmchat.models.spec.model import AttentionSpec, LayerSpec, ModelSpec
from warmchat.models.spec.quirks import Quirks
from warmchat.models.spec.recurrent import DeltaNetSpec
from warmchat.models.spec.streams import NgramsSpec

QUIRKS = {"qwen4_moe": Quirks(wraps_text_model=True), "qwen4_moe_text": qwen4_text.TEXT_QUIRKS}


def describe(config: Any) -> ModelSpec:
    def layer(index: int, mixer: AttentionSpec | DeltaNetSpec) -> LayerSpec:
        sparse = qwen3_5_moe_text.sparse_layer(config, mixer, normalised=config.norm_topk_prob)
        return replace(sparse, ngrams=_ngrams(config)) if index + 1 in config.ple_layer_ids else sparse

    return qwen4_text.with_layers(config, layer)


def _ngrams(config: Any) -> NgramsSpec:
    end = config.eos_token_id[0] if isinstance(config.eos_token_id, list) else config.eos_token_id
    return NgramsSpec(config.ple_embed_dim, config.ngram_size, config.heads_per_ngram, config.ple_conv_kernel_size, end)
