"""Speculative decoding: proposers of draft tokens, and the choice of which ones to verify."""
