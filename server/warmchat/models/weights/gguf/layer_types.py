"""Reads which of a GGUF's layers attend, and which of those have a sliding window."""

from warmchat.models.weights.gguf.decoder import ConfigFields, count_layers
from warmchat.models.weights.gguf.file import GgufFile


def attending_layers(file: GgufFile, recurrent: str) -> ConfigFields:
    """Files record the pattern in several ways, but the tensors always show it."""
    attends = (f"blk.{layer}.attn_output.weight" in file.tensors for layer in range(count_layers(file)))
    return {"layer_types": ["full_attention" if each else recurrent for each in attends]}


def all_but_each(period: int, file: GgufFile) -> list[bool]:
    """True for each layer but the last of every `period`."""
    return [(layer + 1) % period != 0 for layer in range(file.require("block_count"))]


def windows(file: GgufFile, default_period: int, default_window: int | None = None) -> ConfigFields:
    window = file.get("attention.sliding_window", default_window)
    pattern = file.get("attention.sliding_window_pattern", default_period)
    slides = pattern if isinstance(pattern, list) else all_but_each(pattern, file)
    return {
        "sliding_window": window or file.require("context_length"),
        "layer_types": ["sliding_attention" if window and each else "full_attention" for each in slides],
    }
