"""RoPE's cosines and sines from a `ModelSpec`, for a batch whose tokens may be under different RoPE variants."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from warmchat.models.spec.model import RopeSpec


class Rotations:
    def __init__(self, rope: RopeSpec, device: torch.device) -> None:
        self._frequencies = torch.tensor([rope.frequencies, rope.long_frequencies], device=device)
        self._axes = torch.tensor(rope.axes or [0] * len(rope.frequencies), device=device)
        self._scale = rope.scale

    def __call__(self, positions: Tensor, variants: Tensor) -> Tensor:
        """`[token, cosines then sines]`, in float32. `positions` is `[token]`, or `[token, axis]` beside images."""
        positions = positions[:, None] if positions.ndim == 1 else positions.index_select(1, self._axes)
        angles = positions.float() * self._frequencies[variants]
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self._scale


@contextmanager
def rope_replaced(modules: Sequence[torch.nn.Module], rotations: Tensor) -> Iterator[None]:
    """Make transformers' rotary modules give these. On their own they pick one LongRoPE variant for a whole batch."""

    def replace(_module: object, _args: object, own: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(half.repeat(1, 1, 2).to(own[0].dtype) for half in rotations.chunk(2, dim=1))

    hooks = [module.register_forward_hook(replace) for module in modules]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
