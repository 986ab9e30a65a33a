"""Draft heads that come with a model: multi-token prediction layers, and Gemma 4's assistant."""
