"""Reads Gemma 4's assistant, from its own folder or GGUF file."""

import copy
from dataclasses import replace
from typing import Any

from transformers import AutoConfig

from warmchat.errors import Unsuitable
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.draft_heads.weights import HeadConfig, HeadWeights
from warmchat.models.spec.draft_head import INPUT_PROJECTION, OUTPUT_PROJECTION, AssistantSpec
from warmchat.models.spec.families import model_spec
from warmchat.models.spec.model import AttentionSpec, ModelSpec
from warmchat.models.weights.gguf.file import GgufFile
from warmchat.models.weights.gguf.gemma4 import gemma4_fields
from warmchat.models.weights.gguf.reader import GgufReader

MODEL_TYPES, ARCHITECTURE = ("gemma4_assistant", "gemma4_unified_assistant"), "gemma4-assistant"


def assistant_in_folder(own: Checkpoint, target: Checkpoint) -> HeadWeights:
    config = own.whole_config
    spec = _describe(config.text_config, config.backbone_hidden_size, model_spec(target.config))
    if config.use_ordered_embeddings:
        assert isinstance(spec.draft_head, AssistantSpec)
        head = replace(
            spec.draft_head, clusters=config.num_centroids, chosen_clusters=config.centroid_intermediate_top_k
        )
        spec = replace(spec, draft_head=head)
    return HeadWeights(own.name, own.fingerprint, spec, own.reader)


def assistant_in_gguf(name: str, file: GgufFile, fingerprint: str, target: Checkpoint) -> HeadWeights:
    """Its layers are read as Gemma 4's. llama.cpp's converter drops the centroids, so every token gets a logit."""
    target_hidden, layers = file.require("embedding_length_out"), file.require("block_count")
    own = {key: file.get(key) for key in file.own_keys} | {"nextn_predict_layers": 0}
    metadata = {f"gemma4.{key}": value for key, value in own.items()} | {"general.architecture": "gemma4"}
    tensors = {key.removeprefix("nextn."): entry for key, entry in file.tensors.items() if "masked_embd" not in key}
    file = replace(file, metadata=metadata, tensors=tensors)
    config = AutoConfig.for_model(**gemma4_fields(file) | {"num_kv_shared_layers": layers})
    shapes = {
        f"{INPUT_PROJECTION}.weight": (config.hidden_size, 2 * target_hidden),
        f"{OUTPUT_PROJECTION}.weight": (target_hidden, config.hidden_size),
    }
    spec = _describe(config, target_hidden, model_spec(target.config))
    return HeadWeights(name, fingerprint, spec, GgufReader(HeadConfig(name, config, shapes), file))


def _describe(config: Any, target_hidden: int, target: ModelSpec) -> ModelSpec:
    unshared = copy.deepcopy(config)
    unshared.num_kv_shared_layers = 0
    spec, layers, sources = model_spec(unshared), [], []
    if (target_hidden, spec.vocabulary) != (target.hidden, target.vocabulary):
        raise Unsuitable(
            f"it is for a model of width {target_hidden} with {spec.vocabulary} tokens, "
            f"and this one has {target.hidden} and {target.vocabulary}"
        )
    for index, layer in enumerate(spec.layers):
        own = layer.mixer
        assert isinstance(own, AttentionSpec)
        source, shared = _last_with_kv(target, slides=own.window is not None)
        kv_heads, size = target.kv_shape(shared)
        if size != own.head_size or spec.heads % kv_heads:
            raise Unsuitable(f"its layer {index} cannot read the KV of the model's layer {source}")
        # As in transformers, a window counts back from the last cached token, and leaves that one out of the count.
        window = own.window and own.window + 1
        mixer = replace(own, qkv=own.qkv[:1], kv_from=index, kv_heads=kv_heads, norms_values=False, window=window)
        layers.append(replace(layer, mixer=mixer))
        sources.append(source)
    return replace(spec, layers=tuple(layers), draft_head=AssistantSpec(target_hidden, tuple(sources)))


def _last_with_kv(target: ModelSpec, *, slides: bool) -> tuple[int, AttentionSpec]:
    for index, layer in reversed(list(enumerate(target.layers))):
        mixer = layer.mixer
        if isinstance(mixer, AttentionSpec) and mixer.kv_from is None and slides == (mixer.window is not None):
            return index, mixer
    raise Unsuitable(f"the model has no layer {'with' if slides else 'without'} a sliding window for it to read")
