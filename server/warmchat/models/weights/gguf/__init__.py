"""Reads a GGUF file's config and tensors, in the terms that transformers uses."""
