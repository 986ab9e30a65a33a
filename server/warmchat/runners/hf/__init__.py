"""The runners that use transformers' own model code: packed, stock and encoder-decoder."""
