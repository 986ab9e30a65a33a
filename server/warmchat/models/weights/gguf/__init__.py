"""Reads a GGUF file as a checkpoint: its config, tokenizer and tensors, in the terms that transformers uses."""
