"""Writes a Q4_K_M file with a large model's shapes, fewer layers and random weights, to measure speed and memory on.

    python -m tests.measure.shapes NAME LLAMA_CPP_SOURCE OUTPUT.gguf

The vocabulary and the chat template come from the `models` folder of llama.cpp's source.
"""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import gguf_metadata as keys
from tests.support.gguf_files import add_metadata
from tests.support.gguf_hybrids import joined, metadata_of, tensors_of
from tests.support.random_blocks import q4_k_m_type, random_rows
from warmchat.models.weights.gguf.header import StringArray, read_header


@dataclass(frozen=True)
class Shape:
    architecture: str
    metadata: Callable
    config: dict  # what differs from the defaults of transformers' config
    vocabulary: str
    template: str
    controls: tuple[str, ...] = ()  # added to the vocabulary; the first is the end token
    markers: tuple[str, ...] = ()  # likewise, but they are part of a reply's text
    joins: tuple[tuple[str, ...], ...] = ()


MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
SHAPES = {
    # One period of its 40 layers. Its own config could not be had: these are the defaults of `qwen4_moe_text`, with
    # the experts of Qwen3.5-35B-A3B and a small n-gram table.
    "qwen4": Shape(
        "qwen4exp",
        keys.qwen4exp,
        {"model_type": "qwen4_moe_text", "num_hidden_layers": 4, "num_experts": 256, "num_experts_per_tok": 8,
         "rope_parameters": QWEN_ROPE, "max_position_embeddings": 262144, "eos_token_id": 151643,
         "ple_layer_ids": [2], "ngram_vocab_size_base": 100_000},
        "qwen35",
        "Qwen3.5-4B",
        controls=("<|im_end|>", "<|im_start|>"),
        markers=MARKERS,
        joins=(
            ("attn_qkv_gate", "attn_qkv", "attn_gate"),
            ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
            *((f"hc_{block}_down_inject", f"hc_{block}_down", f"hc_{block}_inject") for block in ("attn", "ffn")),
        ),
    ),
    # Two periods of Gemma 4 12B's 48 layers.
    "gemma4": Shape(
        "gemma4",
        keys.gemma4,
        {"model_type": "gemma4_unified_text", "num_hidden_layers": 12, "hidden_size": 3840, "intermediate_size": 15360,
         "num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 1,
         "attention_k_eq_v": True, "final_logit_softcapping": 30.0},
        "gemma-4",
        "google-gemma-4-31B-it",
    ),
    # GLM-4.7-Flash's dense layer, and 6 of its 46 others.
    "glm": Shape(
        "deepseek2",
        lambda config: keys.deepseek2(config) | {"tokenizer.ggml.pre": "glm4"},
        {"model_type": "glm4_moe_lite", "num_hidden_layers": 7,
         "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        "qwen2",
        "GLM-4.7-Flash",
        controls=("<|user|>", "<|assistant|>", "<|system|>", "<|observation|>", "[gMASK]", "<sop>"),
        markers=(*MARKERS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    # Qwen3.5's pattern of three gated delta nets to each attention layer, at a size of no published model.
    "hybrid": Shape(
        "qwen35",
        lambda config: keys.qwen35(config) | {"full_attention_interval": 4},
        {"model_type": "qwen3_5_text", "num_hidden_layers": 24, "hidden_size": 1280, "intermediate_size": 6144,
         "num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16, "tie_word_embeddings": True,
         "rope_parameters": QWEN_ROPE},
        "qwen35",
        "Qwen3.5-4B",
        controls=("<|im_end|>", "<|im_start|>"),
        markers=MARKERS,
    ),
    # Qwen3's experts, likewise.
    "experts": Shape(
        "qwen3moe",
        keys.qwen3moe,
        {"model_type": "qwen3_moe", "num_hidden_layers": 20, "hidden_size": 1024, "moe_intermediate_size": 512,
         "num_attention_heads": 16, "head_dim": 128, "norm_topk_prob": True, "vocab_size": 152064},
        "qwen2",
        "Qwen-Qwen3-0.6B",
        controls=("<|im_end|>", "<|im_start|>"),
        markers=MARKERS,
    ),
}  # fmt: skip
WORD = re.compile("[Ġ▁][a-z]{3,}")
OTHER_TOKENS_GAIN = 0.5  # in the output head, so that a greedy reply is whole words, which tokenise as they were made
BLOCK_GAIN = 0.3  # what a block adds to the residual stream


def tokenizer_keys(shape, models, size):
    given = read_header(models / f"ggml-vocab-{shape.vocabulary}.gguf").metadata
    own = {
        key.removeprefix("tokenizer.ggml."): value.read()
        if isinstance(value, StringArray)
        else np.array(value).tolist()
        for key, value in given.items()
        if key.startswith("tokenizer.ggml.")
    }
    tokens, types = own["tokens"], own["token_type"]
    for texts, kind in ((shape.controls, gguf.TokenType.CONTROL), (shape.markers, gguf.TokenType.USER_DEFINED)):
        tokens += (new := [text for text in texts if text not in tokens])
        types += [int(kind)] * len(new)
    tokens += [f"[PAD{token}]" for token in range(len(tokens), size)]
    types += [int(gguf.TokenType.UNUSED)] * (size - len(types))
    if shape.controls:
        own["eos_token_id"] = tokens.index(shape.controls[0])
    template = (models / "templates" / f"{shape.template}.jinja").read_text()
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()} | {"tokenizer.chat_template": template}


def spread_of(name, size, is_tied):
    """The standard deviation of a matrix's weights.

    Routing is spread over the experts only if tokens differ at the router, so an embedding outweighs what the blocks
    add to it. A tied one must not, or the likeliest token would always be the last.
    """
    if name.endswith("token_embd.weight"):
        return 0.1 * size[-1] ** -0.5 if is_tied else 1.0
    is_output = re.search(r"\.(attn_output|ssm_out|ffn_down\w*|ple_value)\.", name)
    return size[-1] ** -0.5 * (BLOCK_GAIN if is_output else 1)


def float_values(name, tensor, architecture, rng):
    """Each is a bfloat16, as in a file that was converted from one."""
    if not tensor.is_meta:
        return tensor.numpy()
    if architecture == "gemma4" and name.endswith("attn_q_norm.weight"):  # it has no other attention scale
        values = np.full(tensor.shape, len(tensor) ** -0.5)
    elif name.endswith("ssm_a"):
        values = -rng.uniform(0.01, 1, tensor.shape)
    elif name.endswith(".bias"):
        values = np.zeros(tensor.shape)
    elif "norm" in name or "scale" in name:
        values = np.ones(tensor.shape)
    else:
        values = rng.normal(0, tensor.shape[-1] ** -0.5, tensor.shape)
    return torch.from_numpy(values).bfloat16().float().numpy()


def write_shape(shape, models, path):
    config, rng = AutoConfig.for_model(**shape.config), np.random.default_rng(0)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    for module in model.modules():
        if hasattr(module, "layer_multipliers"):
            module.to_empty(device="cpu", recurse=False)
            model._init_weights(module)
    tensors = tensors_of(model, shape.architecture)
    for names in shape.joins:
        tensors = joined(tensors, *names, join=torch.cat)
    metadata = tokenizer_keys(shape, models, config.vocab_size) | metadata_of(model, shape.metadata)
    gains = np.where([bool(WORD.fullmatch(text)) for text in metadata["tokenizer.ggml.tokens"]], 1, OTHER_TOKENS_GAIN)
    head = "token_embd.weight" if config.tie_word_embeddings else "output.weight"
    kinds = {name: q4_k_m_type(name, tensors, head) for name in tensors}

    writer = gguf.GGUFWriter(path, shape.architecture)
    add_metadata(writer, metadata | {"general.file_type": int(gguf.LlamaFileType.MOSTLY_Q4_K_M)})
    for name, tensor in tensors.items():
        weights, size = gguf.GGML_QUANT_SIZES[kinds[name]]
        writer.add_tensor_info(name, tensor.shape, np.dtype("f4"), tensor.numel() // weights * size, kinds[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, tensor in tensors.items():
        if kinds[name].name in ("F32", "BF16"):
            writer.write_tensor_data(gguf.quantize(float_values(name, tensor, shape.architecture, rng), kinds[name]))
        else:
            spread = spread_of(name, tensor.shape, config.tie_word_embeddings) * (gains[:, None] if name == head else 1)
            writer.write_tensor_data(random_rows(kinds[name], tensor.shape, spread, rng))
    writer.close()


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[1] not in SHAPES:
        sys.exit(f"{__doc__}\nNAME is one of {', '.join(SHAPES)}.")
    write_shape(SHAPES[sys.argv[1]], Path(sys.argv[2]) / "models", Path(sys.argv[3]))
