"""The attention function that the packed runner gives to transformers, and the reference path behind it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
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
class _SegmentView:
    """One segment of the batch."""

    tokens: slice
    start: int
    end: int
    pages: Tensor  # of the whole sequence
    leads: Tensor | None  # for each token, how many later ones of its span it sees; None if it has no span
    masks: dict[tuple[int | None, int, bool], Tensor] = field(default_factory=dict)  # made once, for all layers

    def mask(self, keys: Tensor, window: int | None, group: int, sees_spans: bool) -> Tensor | None:
        """What to add to the scores of `[group, token]` queries. A lone token sees every key that it is given."""
        count, kind = self.end - self.start, (window, group, sees_spans)
        if count > 1 and kind not in self.masks:
            hidden = ~_visible(count, keys.shape[1], window, self.leads if sees_spans else None, keys.device)
            self.masks[kind] = keys.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf).repeat(group, 1)
        return self.masks.get(kind)


class ReferenceAttention:
    """Plain torch, one sequence at a time, on any device."""

    def __init__(self, batch: FlatBatch, pool: Pool | KVLayout, device: str, sees_spans: Sequence[bool] = ()) -> None:
        """`sees_spans` has an entry for each layer. Only a batch with spans needs it."""
        self._pool, self._sees_spans = pool, sees_spans
        self.calls, self.saw_window = 0, False
        tables, slots = torch.tensor(batch.page_tables, device=device), torch.tensor(batch.slots)
        written = (slots != NO_SLOT).nonzero()[:, 0]
        self._written = slice(None) if len(written) == len(slots) else written.to(device)
        self._pages, self._places = (slots[written] // PAGE).to(device), (slots[written] % PAGE).to(device)
        leads = torch.zeros(len(slots), dtype=torch.long, device=device)
        leads[list(batch.leads)] = leads.new_tensor(list(batch.leads.values()))
        self._segments = [
            _SegmentView(
                tokens := slice(first, first + len(each.tokens)),
                each.start,
                each.end,
                tables[table:][: -(-each.end // PAGE)],
                leads[tokens] if each.spans else None,
            )
            for each, first, table in zip(batch.segments, batch.token_starts, batch.table_starts, strict=True)
        ]

    def attention(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        layer = self._pool.layer(self.calls, query, key, value)
        for pool, states in zip(layer, (key, value), strict=True):
            pool[self._pages, :, self._places] = states[self._written]
        outputs = []
        for segment in self._segments:
            first = max(0, segment.start - params.window + 1) if params.window else 0
            pages = segment.pages[first // PAGE :]
            keys, values = (_gather(pool, pages).narrow(1, first % PAGE, segment.end - first) for pool in layer)
            sees_spans = segment.leads is not None and self._sees_spans[self.calls]
            mask = segment.mask(keys, params.window, query.shape[1] // len(keys), sees_spans)
            outputs.append(_attend(query[segment.tokens], keys, values, mask, params))
        return torch.cat(outputs)


def _gather(pool: Tensor, pages: Tensor) -> Tensor:
    """These pages as `[KV head, position, size]`, in one copy.

    It selects along dimension 0, as along any other torch would first copy the whole pool.
    """
    out = pool.new_empty((pool.shape[1], len(pages), PAGE, pool.shape[3]))
    torch.index_select(pool, 0, pages, out=out.transpose(0, 1))
    return out.flatten(1, 2)


def _visible(queries: int, keys: int, window: int | None, leads: Tensor | None, device: torch.device) -> Tensor:
    """The mask for queries at the last positions. SDPA's own `is_causal` would take them for the first."""
    distance = torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)
    return (distance >= (0 if leads is None else -leads[:, None])) & (distance < (window or keys))


def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, params: AttentionParams) -> Tensor:
    """`query` and the result are `[token, head, size]`."""
    count, heads, size = query.shape
    # The query heads of one KV head go in as further queries, so that they share each read of its keys.
    grouped = query.transpose(0, 1).reshape(len(keys), -1, size)
    if params.softcap is None and params.sinks is None:
        attended = scaled_dot_product_attention(grouped[None], keys[None], values[None], mask, scale=params.scale)
        return attended.reshape(heads, count, -1).transpose(0, 1)
    scores = (grouped @ keys.mT).float() * params.scale
    if params.softcap is not None:
        scores = torch.tanh(scores / params.softcap) * params.softcap
    if mask is not None:
        scores += mask
    if params.sinks is not None:
        sinks = params.sinks.float().repeat_interleave(count).view(len(keys), -1, 1)
        scores = torch.cat([scores, sinks], dim=-1)
    weights = scores.softmax(-1)[..., : keys.shape[1]].to(values.dtype)
    return (weights @ values).view(heads, count, -1).transpose(0, 1)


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
