"""The packed runner: the stock model, with every sequence's tokens in one row and attention over our pages."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AttentionInterface

from warmchat.cache.interface import Cache
from warmchat.cache.paged import PagedCache
from warmchat.runners.interface import Logits, Segment, Unsuitable
from warmchat.runners.internals import other_layer_kinds, rope_settings, slides, swap_attention
from warmchat.runners.paged_attention import PAGE, Pool, Step, paged_attention
from warmchat.runners.torch_model import DeviceLogits, model_inputs, step_sizes

ATTENTION = "warmchat"


def packing_obstacle(config: Any) -> str | None:
    """Why packing would be silently wrong for this model, if its config shows that it would."""
    if kinds := other_layer_kinds(config):
        return f"it has {', '.join(sorted(kinds))} layers"
    if any(rope["rope_type"] in ("dynamic", "longrope") for rope in rope_settings(config)):
        return "its RoPE depends on the batch's largest position"
    return None


class PackedRunner:
    name = "packed"

    def __init__(self, model: Any, device: str, precision: str) -> None:
        self.device, self.precision = device, precision
        self.step_tokens, self.shared_step_tokens = step_sizes(device)
        self.vocabulary: int = model.get_input_embeddings().num_embeddings
        self._model = model
        AttentionInterface.register(ATTENTION, paged_attention)
        self._stock_attention = swap_attention(model, ATTENTION)
        try:
            self._open_pool(1)
        except Exception:
            self.close()
            raise
        self.token_bytes = self._pool.page_bytes // PAGE

    def open_cache(self, memory: int) -> Cache:
        pages = memory // (self.token_bytes * PAGE)
        self._open_pool(max(1, pages))
        return PagedCache(pages, self._pool)

    def regime(self, length: int) -> int:
        return 0

    @torch.inference_mode()
    def submit(self, batch: Sequence[Segment]) -> Logits:
        step = Step(batch, self._pool, self.device)
        output = self._model(**model_inputs(self._model, batch), use_cache=False, warmchat_step=step)
        if not step.calls:
            raise Unsuitable("the model does not use transformers' attention interface")
        if not step.saw_window and slides(self._model.config):
            raise Unsuitable("the model's sliding window lives only in its mask")
        return DeviceLogits(output.logits[0])

    def close(self) -> None:
        swap_attention(self._model, self._stock_attention)

    def _open_pool(self, pages: int) -> None:
        self._pool = Pool(pages)
        self.submit([Segment([0], 0, [0])])  # makes the layers now, so that a pool too large fails at the start
