"""What every block of one forward pass needs to know of the batch."""

from typing import NamedTuple

from torch import Tensor

from warmchat.runners.cuda.layout import BatchArrays
from warmchat.runners.cuda.ops.attention import KernelAttention
from warmchat.runners.cuda.ops.recurrent import KernelRecurrence


class StepContext(NamedTuple):
    fields: BatchArrays[Tensor]
    attention: KernelAttention
    recurrence: KernelRecurrence
    residual: Tensor  # the stream or streams, which are updated in place
    rotations: list[Tensor]  # for each of `ModelSpec.ropes`
    query_growth: Tensor | None
    layer_inputs: Tensor | None  # [token, layer, width]
