"""The logits that are passed to an `on_logits` callback."""

import base64
import sys
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from warmchat.protocol.codecs import Frame


@dataclass(frozen=True, slots=True)
class Logits:
    """The logits for `position`, with one value for each token of the vocabulary. `id` is the actual token there."""

    position: int
    id: int
    values: "array[float]"

    @classmethod
    def from_frame(cls, frame: Frame) -> Self:
        data = frame["data"]
        values = array("f", base64.b64decode(data) if isinstance(data, str) else data)
        if sys.byteorder == "big":
            values.byteswap()
        return cls(frame["position"], frame["id"], values)


LogitsReader = Callable[[Logits], object]  # a plain or async function
