"""Attention over the page pool, for one step."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from warmchat.errors import Unsuitable
from warmchat.runners.cuda import gpu
from warmchat.runners.cuda.kernels import attention, rowwise
from warmchat.runners.cuda.layout import BatchArrays, Bucket
from warmchat.runners.cuda.ops.sizes import width
from warmchat.runners.cuda.tiles import attention_tile
from warmchat.runners.hf.paged_attention import AttentionParams
from warmchat.runners.hf.pool import PAGE, Pool

NO_WINDOW = 1 << 30


class HeadNorm(NamedTuple):
    over: Literal["head", "projection"]
    gains: Tensor  # float32 [query head then key head, size]
    epsilon: float
    norms_values: bool = False


def _packed_heads(states: Tensor) -> Tensor:
    return states if states.stride(2) == 1 else states.contiguous()


@dataclass(slots=True)
class KernelAttention:
    """States are `[token, head, size]`. A layer is named by its index in `Pool.layers`."""

    pool: Pool
    bucket: Bucket
    fields: BatchArrays[Tensor]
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
            SIZE=size, WIDTH=width(size), PAGE=PAGE, PAGE_STRIDE=keys.stride(0), num_warps=1,
        )  # fmt: skip
        return self.attend(self.calls, _packed_heads(query), params)

    def rope_and_write_kv(
        self, layer: int, qkv: Tensor, heads: int, rotations: Tensor | None, norm: HeadNorm | None
    ) -> Tensor:
        """Write the keys and values in `qkv`, if it has any, to their pages, and return its queries."""
        keys, values = self.pool.layers[layer]
        size = keys.shape[3]
        kv_heads, queries = (qkv.shape[1] // size - heads) // 2, qkv.new_empty((len(qkv), heads, size))
        rowwise.rope_and_write_kv[len(qkv), heads + kv_heads](
            qkv, rotations, norm and norm.gains, queries, keys, values, self.fields.slots, qkv.stride(0),
            norm.epsilon if norm else 0.0, NORM=norm and norm.over, NORM_VALUES=bool(norm and norm.norms_values),
            ROTATED=0 if rotations is None else rotations.shape[1],
            HEADS=heads, KV_HEADS=kv_heads, SIZE=size, WIDTH=width(size), ALL_WIDTH=width(heads * size),
            PAGE=PAGE, PAGE_STRIDE=keys.stride(0), num_warps=4 if norm and norm.over == "projection" else 1,
            **gpu.describe(qkv.device).launch_options,
        )  # fmt: skip
        return queries

    def attend(self, layer: int, query: Tensor, params: AttentionParams, gates: Tensor | None = None) -> Tensor:
        """The sigmoids of `gates`, which are `[token, head * size]`, multiply the result."""
        (keys, values), bucket, fields = self.pool.layers[layer], self.bucket, self.fields
        (tokens, heads, size), kv_heads, device = query.shape, keys.shape[1], gpu.describe(query.device)
        partials = query.new_empty((bucket.items, kv_heads, bucket.height, size), dtype=torch.float32)
        log_sums, out = partials.new_empty(partials.shape[:3]), query.new_empty(query.shape)
        shape = {"GROUP": heads // kv_heads, "SIZE": size, "WIDTH": width(size), "HEIGHT": bucket.height}
        tile = attention_tile(device, bucket.height, width(size), keys.element_size())
        attention.attend[bucket.items, kv_heads](
            query, keys, values, fields.items, fields.tables, partials, log_sums, *query.stride()[:2],
            float(params.scale), params.window or NO_WINDOW, float(params.softcap or 1),
            CAPPED=params.softcap is not None, PAGE=PAGE, PAGE_STRIDE=keys.stride(0), **shape,
            KEYS=tile.keys, num_warps=tile.warps, num_stages=tile.stages, **device.launch_options,
        )  # fmt: skip
        attention.merge[tokens, heads](
            partials, log_sums, fields.token_items, params.sinks, gates, out, 0 if gates is None else gates.stride(0),
            SPLITS=bucket.splits, **shape, num_warps=max(1, bucket.splits // 8), **device.launch_options,
        )  # fmt: skip
        return out
