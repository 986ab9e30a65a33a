"""How a token is to be chosen, and what was chosen."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

LogitsRow = NDArray[np.float32]
NoiseKeys = NDArray[np.int64]  # by token; see `gumbel.py`


@dataclass(frozen=True, slots=True)
class SamplingParams:
    temperature: float = 0.0
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    temperature_last: bool = False  # `top_p` and `min_p` go by the probabilities before the temperature
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    seed: int = 0
    logprobs: int | None = None  # how many alternatives to score
    logits: bool = False  # keep the whole row
    noise_keys: NoiseKeys | None = field(default=None, compare=False)

    @property
    def needs_host(self) -> bool:
        """Whether it asks for something that a device's sampler cannot do."""
        return self.logits or self.temperature_last or self.xtc_probability > 0


@dataclass(frozen=True, slots=True)
class Choice:
    token: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()  # likeliest first
    logits: LogitsRow | None = field(default=None, compare=False)
