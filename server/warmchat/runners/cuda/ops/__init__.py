"""Launches the Triton kernels. Nothing here waits for the device, so all of it can be captured in a graph."""
