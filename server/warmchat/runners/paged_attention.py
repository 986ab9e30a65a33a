"""The attention function that the packed runner gives to transformers, and the KV pool that it works on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from warmchat.cache.interface import Bytes
from warmchat.runners.interface import Segment, Unsuitable

PAGE = 16

# Keywords that reach an attention function without bearing on its result.
HARMLESS = {"dropout", "position_ids", "cache_position", "use_cache", "output_attentions", "output_router_logits"}


class Pool:
    """Keys and values as `[KV head, slot, size]`, for each attention call of a forward pass."""

    page_size = PAGE
    layout = f"pages of {PAGE}, torch {torch.__version__}, transformers {transformers.__version__}"

    def __init__(self, pages: int) -> None:
        self._slots = pages * PAGE
        self.layers: list[tuple[Tensor, Tensor]] = []

    def layer(self, index: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Layers differ in shape between models and within some, so each is made when it is first seen."""
        if index == len(self.layers):
            self.layers.append((self._like(keys), self._like(values)))
        return self.layers[index]

    @property
    def page_bytes(self) -> int:
        return sum(part.nbytes for part in self._parts(0))

    @torch.inference_mode()
    def copy(self, source: int, target: int) -> None:
        for into, part in zip(self._parts(target), self._parts(source), strict=True):
            into.copy_(part)

    @torch.inference_mode()
    def export(self, page: int, count: int) -> Bytes:
        parts = [torch.nn.functional.pad(part[:, :count], (0, 0, 0, PAGE - count)) for part in self._parts(page)]
        return torch.cat([part.flatten().view(torch.uint8) for part in parts]).cpu().numpy()

    @torch.inference_mode()
    def load(self, page: int, data: Bytes) -> None:
        parts = self._parts(page)
        pieces = torch.from_numpy(data).to(parts[0].device).split([part.nbytes for part in parts])
        for part, piece in zip(parts, pieces, strict=True):
            part.copy_(piece.view(part.dtype).view(part.shape))

    def _parts(self, page: int) -> list[Tensor]:
        return [tensor[:, page * PAGE : (page + 1) * PAGE] for layer in self.layers for tensor in layer]

    def _like(self, states: Tensor) -> Tensor:
        return states.new_empty((states.shape[0], self._slots, states.shape[2]))


@dataclass(frozen=True, slots=True)
class _Span:
    rows: slice
    slots: Tensor  # of the whole sequence
    read_only: bool


class Step:
    """Where a batch's rows and pages lie. It is worked out once, and every layer uses it."""

    def __init__(self, batch: Sequence[Segment], pool: Pool, device: str) -> None:
        self.pool = pool
        self.calls = 0
        self.saw_window = False
        self.spans: list[_Span] = []
        row = 0
        for segment in batch:
            slots = (torch.tensor(segment.pages)[:, None] * PAGE + torch.arange(PAGE)).flatten()[: segment.end]
            self.spans.append(_Span(slice(row, row + len(segment.tokens)), slots.to(device), segment.read_only))
            row += len(segment.tokens)


def _visible(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """The queries are the last positions. SDPA's own `is_causal` would take them for the first."""
    distance = torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)
    return (distance >= 0) & (distance < (window or keys))


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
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
    warmchat_step: Step | None = None,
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
    pool_keys, pool_values = step.pool.layer(step.calls, key[0], value[0])
    step.calls += 1
    step.saw_window |= sliding_window is not None
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    outputs = []
    for span in step.spans:
        count, slots = span.rows.stop - span.rows.start, span.slots
        if not span.read_only:
            pool_keys[:, slots[-count:]] = key[0, :, span.rows]
            pool_values[:, slots[-count:]] = value[0, :, span.rows]
        if sliding_window:
            slots = slots[-(sliding_window + count - 1) :]
        keys, values = pool_keys.index_select(1, slots), pool_values.index_select(1, slots)
        mask = _visible(count, len(slots), sliding_window, query.device)
        outputs.append(_attend(query[0, :, span.rows], keys, values, mask, scale, softcap, s_aux))
    return torch.cat(outputs, dim=1).transpose(0, 1)[None].contiguous(), None
