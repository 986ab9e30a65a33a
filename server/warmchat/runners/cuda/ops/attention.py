"""Attention over the page pool, for one step."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from warmchat.errors import Unsuitable
from warmchat.models.spec.attention_parts import LatentSpec
from warmchat.runners.cuda import gpu
from warmchat.runners.cuda.kernels import attention, rowwise
from warmchat.runners.cuda.layout import BatchArrays, Bucket
from warmchat.runners.cuda.ops.sizes import width
from warmchat.runners.cuda.tiles import NARROW, attention_tile
from warmchat.runners.hf.paged_attention import AttentionParams
from warmchat.runners.hf.pool import PAGE, Pool

NO_WINDOW = 1 << 30


class HeadNorm(NamedTuple):
    over: Literal["head", "projection"]
    gains: Tensor  # float32 [query head then key head, size]
    epsilon: float
    norms_values: bool = False


class ChosenKeys(NamedTuple):
    groups: Tensor  # see `kernels.indexer.choose_groups`
    group: int  # tokens in each


def latent_group(heads: int) -> int:
    """How many query heads share each read of a latent. The results of more would not fit in registers."""
    return max(group for group in range(1, NARROW + 1) if heads % group == 0)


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
        return self._rope(qkv, heads, rotations, norm, keys, values)

    def rope_index_queries(self, indexer: int, queries: Tensor, rotations: Tensor | None, norm: HeadNorm) -> Tensor:
        """An indexer is named by its index in `Pool.index_keys`."""
        keys = self.pool.index_keys[indexer]
        return self._rope(queries, len(norm.gains), rotations, norm, keys, keys)

    def rope_and_write_latent(
        self, layer: int, latent: LatentSpec, queries: Tensor, kv: Tensor, rotations: Tensor, gains: Tensor
    ) -> Tensor:
        """Write `kv`, a latent and then a key, to its page. Return `queries`, the heads' last parts, after RoPE."""
        (keys, latents), (tokens, heads, size) = self.pool.layers[layer], queries.shape
        out = queries.new_empty(queries.shape)
        rowwise.rope_and_write_latent[tokens, heads + 1](
            queries, kv, rotations, gains, out, keys, latents, self.fields.slots, *queries.stride()[:2], kv.stride(0),
            latent.epsilon, ROTATED=rotations.shape[1], INTERLEAVED=latent.is_interleaved, HEADS=heads, SIZE=size,
            WIDTH=width(size), RANK=latent.rank, RANK_WIDTH=width(latent.rank), PAGE=PAGE, PAGE_STRIDE=keys.stride(0),
            num_warps=1, **gpu.describe(out.device).launch_options,
        )  # fmt: skip
        return out

    def attend(
        self,
        layer: int,
        query: Tensor,
        params: AttentionParams,
        gates: Tensor | None = None,
        *,
        sees_spans: bool = False,
        latent_query: Tensor | None = None,
        chosen: ChosenKeys | None = None,
    ) -> Tensor:
        """The sigmoids of `gates`, which are `[token, head * size]` or `[token, head]`, multiply the result.

        `latent_query` is `[head, token, rank]`. The result is then a latent for each head.
        """
        (keys, values), bucket, fields = self.pool.layers[layer], self.bucket, self.fields
        (tokens, heads, key_size), size, device = query.shape, values.shape[3], gpu.describe(query.device)
        group = heads // keys.shape[1] if latent_query is None else latent_group(heads)
        partials = query.new_empty((bucket.items, heads // group, bucket.height, size), dtype=torch.float32)
        log_sums, out = partials.new_empty(partials.shape[:3]), query.new_empty((tokens, heads, size))
        tile = attention_tile(device, bucket.height, width(max(key_size, size)), keys.element_size())
        attention.attend[bucket.items, heads // group](
            query, latent_query, keys, values, fields.items, fields.tables, fields.leads if sees_spans else None,
            chosen and chosen.groups, partials, log_sums, *query.stride()[:2], tokens, float(params.scale),
            params.window or NO_WINDOW, float(params.softcap or 1), CAPPED=params.softcap is not None, GROUP=group,
            SIZE=key_size, WIDTH=width(key_size), VALUE_SIZE=size, VALUE_WIDTH=width(size), PAGE=PAGE,
            PAGE_STRIDE=keys.stride(0), RUN=chosen.group if chosen else PAGE,
            CHOSEN=chosen.groups.shape[1] - 1 if chosen else 0, HEIGHT=bucket.height, KEYS=tile.keys,
            RELOADS_QUERY=latent_query is not None and tile.stages == 1,  # it has one stage only for lack of room
            num_warps=tile.warps, num_stages=tile.stages, **device.launch_options,
        )  # fmt: skip
        gate_stride, gate_size = (0, 0) if gates is None else (gates.stride(0), gates.shape[1] // heads)
        attention.merge[tokens, heads](
            partials, log_sums, fields.token_items, params.sinks, gates, out, gate_stride, GATE_SIZE=gate_size,
            GROUP=group, SIZE=size, WIDTH=width(size), HEIGHT=bucket.height, SPLITS=bucket.splits,
            num_warps=max(1, bucket.splits // 8), **device.launch_options,
        )  # fmt: skip
        return out

    def _rope(
        self, qkv: Tensor, heads: int, rotations: Tensor | None, norm: HeadNorm | None, keys: Tensor, values: Tensor
    ) -> Tensor:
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
