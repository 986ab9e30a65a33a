"""Which tokens have KV, and where. This package holds no tensors."""
