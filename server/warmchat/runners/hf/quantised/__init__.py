"""Gives a transformers model the fused runner's matmul, so that its weights stay quantised on the CPU."""
