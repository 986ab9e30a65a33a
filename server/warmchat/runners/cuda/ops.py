"""Launches the Triton kernels. Nothing here waits for the device, so all of it can be captured in a graph."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import triton
from torch import Tensor

from warmchat.errors import Unsuitable
from warmchat.models.feed_forward import Activation
from warmchat.runners.cuda.kernels import attention, rowwise
from warmchat.runners.cuda.layout import NARROW, Bucket, Fields
from warmchat.runners.hf.paged_attention import AttentionParams
from warmchat.runners.hf.pool import PAGE, Pool

NO_WINDOW = 1 << 30
GATE_BLOCK = 1024


class HeadNorm(NamedTuple):
    over: Literal["head", "projection"]
    gains: Tensor  # float32 [query head then key head, size]


class Update(NamedTuple):
    """A block's output on its way into the residual stream."""

    values: Tensor
    gain: Tensor | None = None  # of an RMS norm that comes first
    scale: float = 1.0


def _width(size: int) -> int:
    return max(16, int(triton.next_power_of_2(size)))


def _packed_heads(states: Tensor) -> Tensor:
    return states if states.stride(2) == 1 else states.contiguous()


@dataclass(slots=True)
class KernelAttention:
    """One step's attention. States are `[token, head, size]`."""

    pool: Pool
    bucket: Bucket
    fields: Fields[Tensor]
    calls: int = 0
    saw_window: bool = False

    def attention(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Called by a layer of transformers' own model."""
        if key.shape != value.shape:
            raise Unsuitable("its keys and values differ in size")
        keys, values = self.pool.layers[self.calls]
        key, value, (tokens, kv_heads, size) = _packed_heads(key), _packed_heads(value), key.shape
        rowwise.write_kv[tokens, kv_heads](
            *(key, value, keys, values, self.fields.slots, *key.stride()[:2], *value.stride()[:2]),
            SIZE=size, WIDTH=_width(size), PAGE=PAGE, PAGE_STRIDE=keys.stride(0), num_warps=1,
        )  # fmt: skip
        return self.attend(self.calls, _packed_heads(query), params)

    def rope_and_write_kv(
        self, layer: int, qkv: Tensor, rotations: Tensor | None, norm: HeadNorm | None, epsilon: float
    ) -> Tensor:
        """Write the keys and values in `qkv` to their pages, and return its queries."""
        keys, values = self.pool.layers[layer]
        _, kv_heads, _, size = keys.shape
        heads = qkv.shape[1] // size - 2 * kv_heads
        queries = qkv.new_empty((len(qkv), heads, size))
        rowwise.rope_and_write_kv[len(qkv), heads + kv_heads](
            qkv, rotations, norm and norm.gains, queries, keys, values, self.fields.slots, epsilon,
            NORM=norm and norm.over, ROTATED=0 if rotations is None else rotations.shape[1],
            HEADS=heads, KV_HEADS=kv_heads, SIZE=size, WIDTH=_width(size), ALL_WIDTH=_width(heads * size),
            PAGE=PAGE, PAGE_STRIDE=keys.stride(0), num_warps=4 if norm and norm.over == "projection" else 1,
        )  # fmt: skip
        return queries

    def attend(self, layer: int, query: Tensor, params: AttentionParams) -> Tensor:
        (keys, values), bucket, fields = self.pool.layers[layer], self.bucket, self.fields
        (tokens, heads, size), kv_heads = query.shape, keys.shape[1]
        partials = query.new_empty((bucket.items, kv_heads, bucket.height, size), dtype=torch.float32)
        log_sums, out = partials.new_empty(partials.shape[:3]), query.new_empty(query.shape)
        shape = {"GROUP": heads // kv_heads, "SIZE": size, "WIDTH": _width(size), "HEIGHT": bucket.height}
        head_bytes = _width(size) * keys.element_size()
        attention.attend[bucket.items, kv_heads](
            query, keys, values, fields.items, fields.tables, partials, log_sums, *query.stride()[:2],
            params.scale, params.window or NO_WINDOW, params.softcap or 1.0,
            CAPPED=params.softcap is not None, PAGE=PAGE, PAGE_STRIDE=keys.stride(0), **shape,
            KEYS=64 if head_bytes <= 256 else 32 if head_bytes <= 512 else 16,
            num_warps=8 if bucket.height * _width(size) > 8192 else 4,
            num_stages=3 if bucket.height <= NARROW and head_bytes <= 256 else 2,
        )  # fmt: skip
        attention.merge[tokens, heads](
            partials, log_sums, fields.token_items, out if params.sinks is None else params.sinks, out,
            SINKS=params.sinks is not None, SPLITS=bucket.splits, **shape, num_warps=4 if bucket.splits > 1 else 1,
        )  # fmt: skip
        return out


def add_and_norm(residual: Tensor, update: Update, gain: Tensor | None, epsilon: float) -> Tensor:
    """Add `update` to the residual stream in place, and return the next block's input. Gains are float32."""
    out, (tokens, size) = torch.empty_like(residual), residual.shape
    rowwise.add_and_norm[tokens,](
        residual, update.values, update.gain, gain, out, float(update.scale), epsilon,
        NORM_UPDATE=update.gain is not None, NORM_SUM=gain is not None,
        SIZE=size, WIDTH=_width(size), num_warps=8 if size > 2048 else 4,
    )  # fmt: skip
    return out


def gate(gate_and_up: Tensor, activation: Activation) -> Tensor:
    tokens, size = len(gate_and_up), gate_and_up.shape[1] // 2
    out = gate_and_up.new_empty((tokens, size))
    rowwise.gate[tokens, triton.cdiv(size, GATE_BLOCK)](
        gate_and_up, out, GELU=activation == "gelu_tanh", SIZE=size, BLOCK=GATE_BLOCK
    )
    return out
