"""The recurrent mixers, for one step. Inputs are column ranges of one projection's result, so they share a stride."""

from dataclasses import dataclass

from torch import Tensor

from warmchat.models.spec.recurrent import DeltaNetSpec, MambaSpec
from warmchat.runners.cuda import gpu
from warmchat.runners.cuda.kernels import recurrent as kernels
from warmchat.runners.cuda.layout import SEGMENT_FIELDS, BatchArrays, Bucket
from warmchat.runners.cuda.ops.sizes import tile_count, width

CHANNEL_BLOCK, VALUE_BLOCK = 128, 32


@dataclass(frozen=True, slots=True)
class KernelRecurrence:
    """A mixer's part of a slot of `states` is named by the index at which it begins."""

    states: Tensor  # float32 [slot, state]
    bucket: Bucket
    fields: BatchArrays[Tensor]

    def convolve(
        self,
        state: int,
        inputs: Tensor,
        taps: Tensor,
        input_gates: Tensor | None = None,
        output_gates: Tensor | None = None,
        *,
        has_silu: bool = False,
    ) -> Tensor:
        out, channels = inputs.new_empty(inputs.shape), inputs.shape[1]
        kernels.convolve[self._segments, tile_count(channels, CHANNEL_BLOCK)](
            inputs, input_gates, output_gates, taps, self.fields.segments, self.fields.state_targets,
            self.states[:, state:], out, inputs.stride(0), SLOT_STRIDE=self.states.stride(0), CHANNELS=channels,
            TAPS=len(taps) - 1, TOKENS=width(len(taps) - 2, least=4 if self.bucket.is_for_decoding else 16),
            HAS_SILU=has_silu, BLOCK=CHANNEL_BLOCK, num_stages=1, **gpu.describe(out.device).launch_options,
        )  # fmt: skip
        return out

    def scan(
        self,
        state: int,
        mixer: DeltaNetSpec | MambaSpec,
        qkv: tuple[Tensor, Tensor, Tensor],
        steps: Tensor,
        strengths: Tensor | None,
        constants: Tensor,
    ) -> Tensor:
        """`qkv` are column ranges of the convolution's result."""
        out = steps.new_empty((len(steps), mixer.width))
        kernels.scan[self._segments, mixer.heads, tile_count(mixer.value_size, VALUE_BLOCK)](
            *qkv, steps, strengths, constants, self.fields.segments, self.fields.state_targets, self.states[:, state:],
            out, steps.stride(0), SLOT_STRIDE=self.states.stride(0), CHANNELS=mixer.channels,
            KEY_HEADS=mixer.key_heads, HEADS=mixer.heads, KEY_SIZE=mixer.key_size, KEY_WIDTH=width(mixer.key_size),
            VALUE_SIZE=mixer.value_size, BLOCK=VALUE_BLOCK, **gpu.describe(out.device).launch_options,
        )  # fmt: skip
        return out

    @property
    def _segments(self) -> int:
        return len(self.fields.segments) // SEGMENT_FIELDS


def gated_norm(
    values: Tensor, gates: Tensor, gains: Tensor, epsilon: float, *, gates_first: bool, is_sigmoid: bool
) -> Tensor:
    """`gains` is `[group, size]`, and each group of a token's values has an RMS norm of its own."""
    out, (groups, size) = values.new_empty(values.shape), gains.shape
    kernels.gated_norm[len(values), groups](
        values, gates, gains, out, gates.stride(0), epsilon, GATES_FIRST=gates_first, IS_SIGMOID=is_sigmoid,
        SIZE=size, WIDTH=width(size), num_warps=1 if size <= 256 else 4, **gpu.describe(out.device).launch_options,
    )  # fmt: skip
    return out
