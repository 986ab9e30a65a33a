"""The vision half of an image model: transformers' own processor and tower, from safetensors or a GGUF's projector."""
