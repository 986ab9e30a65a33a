"""Numba kernels. They use no `fastmath` and fix the order of every sum, so results repeat bit for bit."""
