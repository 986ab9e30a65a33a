"""Keeps sessions over an engine in another process: llama-server, vLLM or SGLang."""
