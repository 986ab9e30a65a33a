"""Tiny random encoder-decoder models."""

import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from tests.support.tokenizers import for_transformers, unigram

END = 3
T5 = {"d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 3, "tie_word_embeddings": False, "decoder_start_token_id": 0}
BART = {
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "max_position_embeddings": 256,
    "scale_embedding": True,
    "init_std": 0.3,
    "bos_token_id": 1,
    "decoder_start_token_id": END,
    "forced_eos_token_id": None,
}
ARCHITECTURES = {"t5": T5, "bart": BART}


def save_tiny_seq2seq(folder, architecture):
    """Write a checkpoint with T5's kind of tokenizer, and return the model and the tokenizer."""
    torch.manual_seed(0)
    backend = unigram()
    backend.post_processor = processors.TemplateProcessing("$A <|im_end|>", special_tokens=[("<|im_end|>", END)])
    tokenizer = for_transformers(backend, template=None)
    sizes = {"vocab_size": len(tokenizer), "d_model": 32, "pad_token_id": 0, "eos_token_id": END}
    config = AutoConfig.for_model(architecture, **sizes | ARCHITECTURES[architecture])
    model = AutoModelForSeq2SeqLM.from_config(config).eval()
    if architecture == "bart":
        model.generation_config.forced_bos_token_id = 1
    else:  # as it starts out, a T5 only repeats its last token, whatever its input
        with torch.no_grad():
            model.shared.weight *= 0.1
            for name, parameter in model.named_parameters():
                if name.endswith(".q.weight"):
                    parameter *= 3
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer
