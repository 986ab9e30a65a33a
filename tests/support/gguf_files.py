"""Writes tiny GGUF models with the `gguf` package, under the names and in the row order that llama.cpp uses."""

import json
import zlib
from functools import cache

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, TokenType

from tests.support.loading import find
from tests.support.models import FAMILIES, save_tiny_model
from tests.support.tokenizers import CHATML, byte_level
from warmchat.models.reference.forward import reference_logits
from warmchat.runners.probe import relative_errors

WIDTHS = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8}  # whole K-quant blocks
INTERLEAVED = ("llama", "granite", "smollm3", "mistral3")
FLOAT_TYPES = ("F32", "F16", "BF16")


def quantised_rows(kind, shape, seed):
    """The bytes of a random matrix of this type, with weights of about 0.06."""
    rng, kind = np.random.default_rng(seed), GGMLQuantizationType[kind]
    if kind.name in (*FLOAT_TYPES, "MXFP4"):
        return gguf.quantize(rng.normal(0, 0.06, shape).astype(np.float32), kind).view(np.uint8)
    blocks = rng.choice(_usable_blocks(kind), shape[0] * shape[1] // gguf.GGML_QUANT_SIZES[kind][0])
    return blocks.reshape(shape[0], -1)


@cache
def _usable_blocks(kind):
    """The package cannot quantise to most types. So these are random bytes that happen to hold sensible scales."""
    blocks = np.random.default_rng(0).integers(256, size=(20_000, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    with np.errstate(all="ignore"):
        weights = gguf.dequantize(blocks, kind)
        return blocks[(weights.std(1) > 0.02) & (np.abs(weights).mean(1) < 0.1)]


def tokenizer_metadata(tokenizer):
    """For `byte_level` or `byte_fallback` of `tests.support.tokenizers`."""
    model, controls = json.loads(tokenizer.to_str())["model"], tokenizer.get_added_tokens_decoder()
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    types = [TokenType.CONTROL if token in controls else TokenType.NORMAL for token in range(len(tokens))]
    fields = {"tokens": tokens, "bos_token_id": 1, "eos_token_id": 3}
    if model["byte_fallback"]:
        types = [TokenType.BYTE if text.startswith("<0x") else kind for text, kind in zip(tokens, types, strict=True)]
        ranks = {"".join(merge): rank for rank, merge in enumerate(model["merges"])}
        fields |= {"model": "llama", "scores": [-float(ranks.get(text, 0)) for text in tokens], "unknown_token_id": 0}
        fields["metaspace.prepend_scheme"] = tokenizer.pre_tokenizer.prepend_scheme
    else:
        fields |= {"model": "gpt2", "pre": "gpt-2", "merges": [" ".join(merge) for merge in model["merges"]]}
    fields["token_type"] = list(map(int, types))
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()} | {"tokenizer.chat_template": CHATML}


def add_metadata(writer, metadata):
    """A numpy array stands for 64-bit integers."""
    kinds = gguf.GGUFValueType
    for key, value in metadata.items():
        name = key if key.startswith(("general.", "tokenizer.", "prism.")) else f"{writer.arch}.{key}"
        if isinstance(value, np.ndarray):
            writer.add_key_value(name, value.tolist(), kinds.ARRAY, kinds.UINT64)
        elif type(value) is int and value >= 0:  # llama.cpp insists on this type for sizes and ids
            writer.add_key_value(name, value, kinds.UINT32)
        elif value is not None:
            writer.add_key_value(name, value, kinds.get_type(value))


def write_gguf(path, architecture, metadata, tensors, **options):
    """`tensors` holds float32 arrays, or pairs of bytes and a type's name. A value of None is left out."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **options)
    add_metadata(writer, metadata)
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=GGMLQuantizationType[tensor[1]])
        elif tensor is not None:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def save_tiny_gguf(
    path, family="llama biased", architecture="llama", *, kinds=("F32",), config=(), metadata=(), tensors=(), **options
):
    """Write the file, and return the model that it stands for. The matrices take turns at having each of `kinds`."""
    source = path.parent.parent / f"{path.parent.name}-source"
    model = save_tiny_model(source, family, **(WIDTHS if family in FAMILIES else {}) | dict(config))
    all_metadata = sizes_of(model.config) | tokenizer_metadata(byte_level()) | dict(metadata)
    write_gguf(path, architecture, all_metadata, _tensors(model, architecture, kinds) | dict(tensors), **options)
    return model


def sizes_of(config):
    sizes = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", None),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": getattr(config, "head_dim", None),
    }
    return sizes | {"attention.layer_norm_rms_epsilon": getattr(config, "rms_norm_eps", None)}


def _tensors(model, architecture, kinds):
    known_as = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(known_as, model.config.num_hidden_layers), {}
    for index, (own_name, parameter) in enumerate(model.named_parameters()):
        name, kind = names.get_name(own_name, try_suffixes=(".weight", ".bias")), kinds[index % len(kinds)]
        values = parameter.detach().numpy()
        if values.ndim == 2 and kind != "F32":
            values = quantised_rows(kind, values.shape, zlib.crc32(name.encode()))
            parameter.data = torch.tensor(gguf.dequantize(values, GGMLQuantizationType[kind]))
        if architecture in INTERLEAVED and (".attn_q." in name or ".attn_k." in name):
            half = model.model.layers[0].self_attn.head_dim // 2
            values = values[np.arange(len(values)).reshape(-1, 2, half).swapaxes(1, 2).ravel()]
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            values = values + 1
        tensors[name] = (values, kind) if values.dtype == np.uint8 else values
    return tensors


def assert_same_logits(path, model):
    """The file's config and weights, in transformers' own layers, give the model's logits."""
    tokens, checkpoint = list(range(10, 110)), find(path)
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0].numpy()
    logits = reference_logits(checkpoint.config, checkpoint.tensor, tokens, range(len(tokens)))
    assert relative_errors(logits, expected).max() < 1e-4
