"""The fused CPU runner, and its Numba kernels."""
