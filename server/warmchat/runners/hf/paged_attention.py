"""The attention function that the packed runner gives to transformers, and the reference path behind it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from warmchat.errors import Unsuitable
from warmchat.runners.hf.pool import PAGE, KVLayout, Pool
from warmchat.runners.interface import Segment

# Keywords that reach an attention function without bearing on its result.
HARMLESS = {"dropout", "position_ids", "cache_position", "use_cache", "output_attentions", "output_router_logits"}


@dataclass(frozen=True, slots=True)
class AttentionParams:
    """How one layer attends."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None


class AttentionBatch(Protocol):
    """Where a batch's rows and pages lie. It is worked out once, and every layer uses it."""

    calls: int
    saw_window: bool

    def attention(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Write the next layer's KV and attend. All are `[row, head, size]`."""


@dataclass(frozen=True, slots=True)
class _Span:
    rows: slice
    end: int
    pages: Tensor  # of the whole sequence
    written: tuple[Tensor, Tensor] | None  # each row's page, and its place there


class ReferenceAttention:
    """Plain torch, one sequence at a time, on any device."""

    def __init__(self, batch: Sequence[Segment], pool: Pool | KVLayout, device: str) -> None:
        self._pool = pool
        self.calls, self.saw_window = 0, False
        self.widest_group = 1  # query heads for one KV head
        self._spans: list[_Span] = []
        row = 0
        for segment in batch:
            pages = torch.tensor(segment.pages[: -(-segment.end // PAGE)], device=device)
            positions = torch.arange(segment.start, segment.end, device=device)
            written = None if segment.read_only else (pages[positions // PAGE], positions % PAGE)
            self._spans.append(_Span(slice(row, row + len(segment.tokens)), segment.end, pages, written))
            row += len(segment.tokens)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        layer = self._pool.layer(self.calls, key.transpose(0, 1), value.transpose(0, 1))
        self.widest_group = max(self.widest_group, query.shape[1] // key.shape[1])
        outputs = []
        for span in self._spans:
            count = span.rows.stop - span.rows.start
            if span.written:
                for pool, states in zip(layer, (key, value), strict=True):
                    pool[span.written[0], :, span.written[1]] = states[span.rows]
            first = max(0, span.end - count - params.window + 1) if params.window else 0
            # Select along dimension 0: along dimension 1, torch would first copy the whole pool.
            keys, values = (
                pool.index_select(0, span.pages[first // PAGE :])
                .transpose(0, 1)
                .flatten(1, 2)[:, first % PAGE :][:, : span.end - first]
                for pool in layer
            )
            mask = _visible(count, span.end - first, params.window, query.device)
            outputs.append(_attend(query[span.rows].transpose(0, 1), keys, values, mask, params))
        return torch.cat(outputs, dim=1).transpose(0, 1).contiguous()


def _visible(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """The queries are the last positions. SDPA's own `is_causal` would take them for the first."""
    distance = torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)
    return (distance >= 0) & (distance < (window or keys))


def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, params: AttentionParams) -> Tensor:
    scale, softcap, sinks = params.scale, params.softcap, params.sinks
    plain, decoding = softcap is None and sinks is None, len(mask) == 1  # a lone row sees every key that it is given
    # On CUDA, grouped heads together with a mask would select the kernel that holds every score in memory.
    if not (plain and (decoding or query.is_cpu)):
        keys, values = (states.repeat_interleave(len(query) // len(states), 0) for states in (keys, values))
    if plain:
        return torch.nn.functional.scaled_dot_product_attention(
            query[None],
            keys[None],
            values[None],
            None if decoding else mask,
            scale=scale,
            enable_gqa=len(keys) < len(query),
        )[0]
    scores = (query @ keys.mT).float() * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, scores.shape[1], 1)], dim=-1)
    return scores.softmax(-1)[..., : keys.shape[1]].to(values.dtype) @ values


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
