"""Reads the safetensors checkpoints that GPTQ, AWQ and compressed-tensors write, without their libraries."""
