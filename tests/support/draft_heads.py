"""Tiny random models with the draft heads that their families publish, as folders and as GGUF files."""

import copy

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.gguf_files import sizes_of, write_gguf
from tests.support.models import GEMMA_4, SIZES, save_tiny_model

# As in the published models, the last layer has attention.
MTP_LAYERS = {"layer_types": ["linear_attention", "linear_attention", "full_attention"], "attention_bias": False}
MTP_GGUF_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}
CLUSTERED = {"use_ordered_embeddings": True, "num_centroids": 6, "centroid_intermediate_top_k": 2}


GEMMA = {
    "attention.sliding_window": 16,
    "attention.sliding_window_pattern": [True, False] * 2,
    "attention.key_length": 64,
    "attention.key_length_swa": 32,
    "rope.freq_base": 1e6,
    "final_logit_softcapping": 3.0,
}


def add_mtp(folder):
    """Add a layer like the checkpoint's last, with other weights. Returns the new tensors."""
    torch.manual_seed(1)
    tensors = load_file(folder / "model.safetensors")
    hidden = len(tensors["model.norm.weight"])
    shapes = {
        name.replace("model.layers.2", "layers.0"): each.shape for name, each in tensors.items() if "s.2." in name
    }
    shapes = {name: shape for name, shape in shapes.items() if name.startswith("layers.0")}
    shapes |= {f"{name}.weight": (hidden, 2 * hidden) if name == "fc" else (hidden,) for name in MTP_GGUF_NAMES}
    mtp = {f"mtp.{name}": torch.randn(shape) * (0.1 if len(shape) > 1 else 0.2) for name, shape in shapes.items()}
    save_file(tensors | mtp, folder / "model.safetensors", {"format": "pt"})
    return mtp


def save_with_mtp(folder, family="qwen3_5_text"):
    save_tiny_model(folder, family, **MTP_LAYERS)
    add_mtp(folder)
    return folder


def mtp_for_gguf(mtp, architecture, block):
    """A dense layer's tensors as llama.cpp's converter writes them."""
    known_as = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(known_as, block + 1), {}
    for own, values in mtp.items():
        if (part := own.split(".")[1]) in MTP_GGUF_NAMES:
            name = f"blk.{block}.nextn.{MTP_GGUF_NAMES[part]}.weight"
        else:
            name = names.get_name(own.replace("mtp.layers.0", f"model.layers.{block}"), (".weight",))
        tensors[name] = (values + name.endswith("norm.weight")).numpy()
    return tensors


def save_assistant(folder, target_config, **changes):
    torch.manual_seed(2)
    text = SIZES | GEMMA_4 | {"vocab_size": target_config.vocab_size, "vocab_size_per_layer_input": 0}
    text |= {"hidden_size": 64, "num_hidden_layers": 3, "final_logit_softcapping": None}
    text |= {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
    fields = {"text_config": copy.deepcopy(text), "backbone_hidden_size": target_config.hidden_size} | changes
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gemma4_assistant", **fields)).eval()
    with torch.no_grad():
        for name, values in model.state_dict().items():
            if name.endswith("token_ordering"):
                values[:] = torch.randperm(len(values))
            elif values.ndim == 1:
                values += torch.randn_like(values) * 0.2
                values *= len(values) ** -0.5 if name.endswith("q_norm.weight") else 1
            else:
                values.normal_(std=0.1)
    model.save_pretrained(folder)
    return model


def write_assistant_gguf(path, model):
    config, tensors = model.config.text_config, {"rope_freqs.weight": np.float32([1] * 8 + [1e30] * 24)}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, config.num_hidden_layers)
    for own, values in model.state_dict().items():
        name = f"nextn.{own}" if "_projection" in own else names.get_name(own, (".weight",))
        if own != "lm_head.weight":
            tensors[f"{name.removesuffix('.weight')}.weight"] = values.numpy()
    metadata = sizes_of(config.per_layer_config[0]) | GEMMA | {"final_logit_softcapping": None}
    metadata |= {"attention.sliding_window_pattern": [True, True, False], "attention.shared_kv_layers": 3}
    metadata |= {"embedding_length_out": model.config.backbone_hidden_size, "nextn_predict_layers": 3}
    return write_gguf(path, "gemma4-assistant", metadata, tensors)
