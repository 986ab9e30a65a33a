"""Which models are loaded, within the memory that they share."""
