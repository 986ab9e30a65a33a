"""Loading a model's tokenizer and chat template, from its folder or from a GGUF's metadata."""
