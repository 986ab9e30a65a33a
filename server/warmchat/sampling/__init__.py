"""Chooses a token from logits, on the host."""
