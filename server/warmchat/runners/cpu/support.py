"""Which models the fused runner covers on this machine. It can be asked before any weights are downloaded."""

from typing import Any

from warmchat.runners.cpu.kernels import target
from warmchat.runners.hf.internals import llama_obstacle


def fused_obstacle(config: Any) -> str | None:
    """Why the fused runner cannot run the text model that has this transformers config, or None if it can."""
    return target.unsupported_reason() or llama_obstacle(config)
