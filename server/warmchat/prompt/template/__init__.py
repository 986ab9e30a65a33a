"""A chat template: where it comes from, what it can do, and rendering messages with it."""
