"""Launches the Triton kernels. Nothing here waits for the device, so all of it can be captured in a graph."""

from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from warmchat.errors import Unsuitable
from warmchat.runners.cuda.kernels import attention, rowwise
from warmchat.runners.cuda.layout import NARROW, Bucket, Fields
from warmchat.runners.hf.paged_attention import AttentionParams
from warmchat.runners.hf.pool import PAGE, Pool

NO_WINDOW = 1 << 30
GATE_BLOCK = 1024


def _width(size: int) -> int:
    return max(16, int(triton.next_power_of_2(size)))


def _packed_heads(states: Tensor) -> Tensor:
    return states if states.stride(2) == 1 else states.contiguous()


@dataclass(slots=True)
class KernelAttention:
    """One step's attention. States are `[row, head, size]`."""

    pool: Pool
    bucket: Bucket
    fields: Fields[Tensor]
    calls: int = 0
    saw_window: bool = False

    def attention(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """As a stock model's layer calls it."""
        if key.shape != value.shape:
            raise Unsuitable("its keys and values differ in size")
        keys, values = self.pool.layers[self.calls]
        key, value, (rows, kv_heads, size) = _packed_heads(key), _packed_heads(value), key.shape
        rowwise.write_kv[rows, kv_heads](
            *(key, value, keys, values, self.fields.slots, *key.stride()[:2], *value.stride()[:2]),
            SIZE=size, WIDTH=_width(size), PAGE=PAGE, PAGE_STRIDE=keys.stride(0), num_warps=1,
        )  # fmt: skip
        return self.attend(self.calls, _packed_heads(query), params)

    def place_heads(self, layer: int, qkv: Tensor, rotations: Tensor, gains: Tensor | None, epsilon: float) -> Tensor:
        """Write the keys and values in `qkv` to their pages, and return its queries."""
        keys, values = self.pool.layers[layer]
        _, kv_heads, _, size = keys.shape
        heads = qkv.shape[1] // size - 2 * kv_heads
        rowwise.place_heads[len(qkv), heads + kv_heads](
            qkv, rotations, qkv if gains is None else gains, keys, values, self.fields.slots, epsilon,
            NORMED=gains is not None, HEADS=heads, KV_HEADS=kv_heads, SIZE=size, WIDTH=_width(size),
            PAGE=PAGE, PAGE_STRIDE=keys.stride(0), num_warps=1,
        )  # fmt: skip
        return qkv.view(len(qkv), -1, size)[:, :heads]

    def attend(self, layer: int, query: Tensor, params: AttentionParams) -> Tensor:
        (keys, values), bucket, fields = self.pool.layers[layer], self.bucket, self.fields
        (rows, heads, size), kv_heads = query.shape, keys.shape[1]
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
        attention.merge[rows, heads](
            partials, log_sums, fields.rows, out if params.sinks is None else params.sinks, out,
            SINKS=params.sinks is not None, SPLITS=bucket.splits, **shape, num_warps=4 if bucket.splits > 1 else 1,
        )  # fmt: skip
        return out


def add_and_norm(stream: Tensor, change: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    out, (rows, size) = torch.empty_like(stream), stream.shape
    warps = 8 if size > 2048 else 4
    rowwise.add_and_norm[rows,](stream, change, gain, out, epsilon, SIZE=size, WIDTH=_width(size), num_warps=warps)
    return out


def gate(gate_and_up: Tensor) -> Tensor:
    rows, size = len(gate_and_up), gate_and_up.shape[1] // 2
    out = gate_and_up.new_empty((rows, size))
    rowwise.gate[rows, triton.cdiv(size, GATE_BLOCK)](gate_and_up, out, SIZE=size, BLOCK=GATE_BLOCK)
    return out
