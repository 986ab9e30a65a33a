"""Tiny random embedding models, as sentence-transformers saves them."""

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoConfig, AutoModel

from tests.support.tokenizers import byte_level, for_transformers

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def save_sentence_model(folder, pooling, after=(), include_prompt=True, family="bert", changes=None, **options):
    torch.manual_seed(0)
    tokenizer = for_transformers(byte_level(340))
    tokenizer.pad_token, tokenizer.chat_template, tokenizer.model_max_length = tokenizer.eos_token, None, 64
    positions = {"max_position_embeddings": 65 + tokenizer.pad_token_id, "pad_token_id": tokenizer.pad_token_id}
    config = AutoConfig.for_model(family, vocab_size=340, **SIZES | positions | (changes or {}))
    model = AutoModel.from_config(config)
    for tensor in model.state_dict().values():  # as they start, the layers would hardly change the embeddings
        tensor += torch.randn_like(tensor) * (0.2 if tensor.ndim == 1 else 0.08)
    model.save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    pooler = modules.Pooling(config.hidden_size, pooling, include_prompt)
    steps = [modules.Transformer(str(folder / "base")), pooler, *after]
    SentenceTransformer(modules=steps, device="cpu", **options).save(str(folder / "model"))
    return folder / "model"


def cosines(rows, others):
    return (rows * others).sum(-1) / np.linalg.norm(rows, axis=-1) / np.linalg.norm(others, axis=-1)
