"""Triton kernels. `runners/gpu/ops.py` launches them."""
