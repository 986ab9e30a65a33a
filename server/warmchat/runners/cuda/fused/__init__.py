"""The forward pass that a `ModelSpec` describes, on weights that are read from the checkpoint one by one."""
