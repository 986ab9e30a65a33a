"""The disk tier of the KV cache."""
