"""Triton kernels. The modules of `runners/cuda/ops` launch them."""
