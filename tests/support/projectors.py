"""Writes an image model's tower as llama.cpp's converter does, or as Ollama's do."""

import re

import gguf
import torch

KINDS = {"qwen": "qwen3vl_merger", "gemma3": "gemma3", "gemma4_unified": "gemma4uv", "gemma4": "gemma4v"}
CLAMPS = (".input_min", ".input_max", ".output_min", ".output_max")
# From a name in the model to one that the `gguf` package's table has, or else to the file's own.
FOR_THE_TABLE = {
    r"^visual\.merger\.linear_fc1": "mm.0",
    r"^visual\.merger\.linear_fc2": "mm.2",
    r"^visual\.merger\.norm": "v.post_ln",
    r"^visual\.deepstack_merger_list\.1": "v.deepstack.2",
    r"^visual\.deepstack_merger_list\.0": "v.deepstack.0",
    r"^(v\.deepstack\.\d)\.linear_": r"\1.",
    r"^vision_tower\.(embeddings|post_layernorm)": r"vision_tower.vision_model.\1",
    r"^multi_modal_projector\.mm_input_projection_weight": "mm.input_projection.weight",
    r"^vision_tower\.patch_embedder\.input_proj": "v.patch_embd",
    r"^(vision_tower\.patch_embedder\.position_embedding_table|embed_vision\.pos_embedding)": "v.position_embd.weight",
    r"^vision_tower\.std": "v.std",
    r"^embed_vision\.(multimodal_embedder\.)?embedding_projection": "mm.input_projection",
    r"^embed_vision\.patch_dense": "v.patch_embd",
    r"^embed_vision\.patch_ln": "v.patch_norm.",
    r"^embed_vision\.pos_norm": "v.patch_norm.3",
    r"\.linear\.weight": ".weight",
}
IN_BLOBS = {
    r"^visual\.patch_embed\.proj": "v.patch_embed",
    r"^visual\.deepstack_merger_list": "v.deepstack_merger",
    r"^(visual\.blocks|vision_tower\.encoder\.layers)": "v.blk",
    r"^(visual|vision_tower(\.embeddings)?)": "v",
    r"\.attn\.proj": ".attn_out",
    r"\.self_attn\.out_proj": ".attn_output",
    r"\.self_attn\.(.)_proj": r".attn_\1",
    r"^multi_modal_projector": "mm",
    r"_weight$": ".weight",
}


def _renamed(name, replacements):
    for pattern, replacement in replacements.items():
        name = re.sub(pattern, replacement, name)
    return name


def _tower(model):
    tensors = {name: each for name, each in model.model.state_dict().items() if "language_model" not in name}
    return {name: torch.atleast_1d(each + ("soft_emb_norm" in name)) for name, each in tensors.items()}


def _metadata(model):
    config = model.config
    metadata = {"vision.attention.head_count": getattr(config.vision_config, "num_attention_heads", 0)}
    return metadata | ({"vision.projector.scale_factor": 2} if config.model_type == "gemma3" else {})


def as_mmproj(model):
    """The metadata and the tensors, for `write_gguf`."""
    model_type, names, tensors = model.config.model_type, gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 3), {}
    layers = "vision_tower.vision_model.encoder." if model_type == "gemma3" else "vision_model.model."
    for own, values in _tower(model).items():
        name = _renamed(own, FOR_THE_TABLE).replace("vision_tower.encoder.", layers)
        name = name if name.startswith(("v.", "mm.")) else names.get_name(name, (".weight", ".bias", *CLAMPS))
        if own.endswith("patch_embed.proj.weight"):
            values, tensors[f"{name}.1"] = values.unbind(2)
        elif own.endswith("input_proj.weight"):
            values = values.view(-1, 4, 4, 3).permute(0, 3, 1, 2)
        elif re.search(r"patch_ln1|patch_dense\.weight", own):
            values = values[..., torch.arange(values.shape[-1]).view(-1, 3).T.flatten()]
        elif own.endswith("pos_embedding"):
            values = values.permute(1, 0, 2)
        tensors[name] = values
    kind = next(kind for start, kind in KINDS.items() if model_type.startswith(start))
    metadata = _metadata(model) | {"vision.projector_type" if "gemma4" in kind else "projector_type": kind}
    metadata["has_vision_encoder"] = True
    if model_type.startswith("qwen3_vl"):
        metadata["vision.is_deepstack_layers"] = [True, False, True]
    if "qwen" in kind:
        metadata |= {"vision.image_min_pixels": 16 * 16, "vision.image_max_pixels": 72 * 72}
    return metadata, {name: each.contiguous().numpy() for name, each in tensors.items()}


def as_in_blob(model):
    """Likewise for Qwen's and Gemma 3's, in the model's own file. Gemma 4's has llama.cpp's names there."""
    tensors, metadata = {}, _metadata(model)
    for own, values in _tower(model).items():
        name = _renamed(own, IN_BLOBS)
        if ".attn.qkv" in name:
            parts = zip("qkv", values.chunk(3), strict=True)
            tensors |= {name.replace("attn.qkv", f"attn_{letter}"): part for letter, part in parts}
        else:
            tensors[name] = values.flatten(0, 1) if values.ndim == 5 else values
    if "qwen" in model.config.model_type:
        metadata |= {"vision.shortest_edge": 16 * 16, "vision.longest_edge": 72 * 72}
        metadata["vision.deepstack_visual_indexes"] = getattr(
            model.config.vision_config, "deepstack_visual_indexes", None
        )
    return metadata, {name: each.contiguous().numpy() for name, each in tensors.items()}
