"""Runs the layers of an encoder, which is a vision tower or an embedding model, on the fused step in `int8`."""
