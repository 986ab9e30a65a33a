"""The packed runner with its fast parts: Triton kernels, CUDA graphs and sampling on the device."""
