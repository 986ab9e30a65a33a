"""The attention function that the packed runner gives to transformers, and the reference path behind it."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from warmchat.errors import Unsuitable
from warmchat.runners.batch import NO_SLOT, FlatBatch
from warmchat.runners.hf.pool import PAGE, KVLayout, Pool

# Keywords that reach an attention function without affecting its result.
HARMLESS = {"dropout", "position_ids", "cache_position", "use_cache", "output_attentions", "output_router_logits"}


@dataclass(frozen=True, slots=True)
class AttentionParams:
    """How one layer attends."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None


class AttentionBatch(Protocol):
    """Attention for one batch. Where its tokens and pages lie is worked out once, and every layer uses that."""

    calls: int
    saw_window: bool

    def attention(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Write the next layer's KV and attend. All are `[token, head, size]`."""


@dataclass(frozen=True, slots=True)
class _Span:
    """One segment of the batch."""

    tokens: slice
    start: int
    end: int
    pages: Tensor  # of the whole sequence


class ReferenceAttention:
    """Plain torch, one sequence at a time, on any device."""

    def __init__(self, batch: FlatBatch, pool: Pool | KVLayout, device: str) -> None:
        self._pool = pool
        self.calls, self.saw_window = 0, False
        tables, slots = torch.tensor(batch.page_tables, device=device), torch.tensor(batch.slots)
        written = (slots != NO_SLOT).nonzero()[:, 0]
        self._written = slice(None) if len(written) == len(slots) else written.to(device)
        self._pages, self._places = (slots[written] // PAGE).to(device), (slots[written] % PAGE).to(device)
        self._spans = [
            _Span(slice(first, first + len(each.tokens)), each.start, each.end, tables[table:][: -(-each.end // PAGE)])
            for each, first, table in zip(batch.segments, batch.token_starts, batch.table_starts, strict=True)
        ]

    def attention(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        layer = self._pool.layer(self.calls, query, key, value)
        for pool, states in zip(layer, (key, value), strict=True):
            pool[self._pages, :, self._places] = states[self._written]
        outputs = []
        for span in self._spans:
            first = max(0, span.start - params.window + 1) if params.window else 0
            pages = span.pages[first // PAGE :]
            keys, values = (_gather(pool, pages).narrow(1, first % PAGE, span.end - first) for pool in layer)
            outputs.append(_attend(query[span.tokens], keys, values, params))
        return torch.cat(outputs)


def _gather(pool: Tensor, pages: Tensor) -> Tensor:
    """These pages as `[KV head, position, size]`, in one copy.

    It selects along dimension 0, as along any other torch would first copy the whole pool.
    """
    out = pool.new_empty((pool.shape[1], len(pages), PAGE, pool.shape[3]))
    torch.index_select(pool, 0, pages, out=out.transpose(0, 1))
    return out.flatten(1, 2)


def _visible(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """The mask for queries at the last positions. SDPA's own `is_causal` would take them for the first."""
    distance = torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)
    return (distance >= 0) & (distance < (window or keys))


def _attend(query: Tensor, keys: Tensor, values: Tensor, params: AttentionParams) -> Tensor:
    """`query` and the result are `[token, head, size]`."""
    count, heads, size = query.shape
    scale, softcap, sinks = params.scale, params.softcap, params.sinks
    is_plain = softcap is None and sinks is None
    if is_plain and count == 1:
        # A lone token sees every key that it is given. Its grouped heads go in as queries, and share each read.
        grouped = query.reshape(1, len(keys), -1, size)
        return scaled_dot_product_attention(grouped, keys[None], values[None], scale=scale).reshape(1, heads, -1)
    query, mask = query.transpose(0, 1), _visible(count, keys.shape[1], params.window, query.device)
    # On CUDA, grouped heads together with a mask would select the kernel that holds every score in memory.
    if not (is_plain and query.is_cpu):
        keys, values = (states.repeat_interleave(heads // len(states), 0) for states in (keys, values))
    if is_plain:
        return scaled_dot_product_attention(
            query[None], keys[None], values[None], mask, scale=scale, enable_gqa=len(keys) < heads
        )[0].transpose(0, 1)
    scores = (query @ keys.mT).float() * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, count, 1)], dim=-1)
    return (scores.softmax(-1)[..., : keys.shape[1]].to(values.dtype) @ values).transpose(0, 1)


def paged_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    warmchat_step: AttentionBatch | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    step = warmchat_step
    if step is None:
        raise Unsuitable("the model does not pass keywords on to its attention")
    unknown = [name for name, given in others.items() if given is not None and name not in HARMLESS]
    if attention_mask is not None or unknown:
        raise Unsuitable(f"the model's attention takes {', '.join(unknown) or 'a mask of its own'}")
    params = AttentionParams(query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, softcap, s_aux)
    output = step.attention(query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1), params)
    step.calls += 1
    step.saw_window |= sliding_window is not None
    return output[None], None
