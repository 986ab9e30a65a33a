"""Weight formats, and quantising float weights to them."""
