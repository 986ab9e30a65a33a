"""The packed runner: the stock model, with every sequence's tokens in one row and attention over our pages."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AttentionInterface

from warmchat.cache.interface import Cache
from warmchat.cache.paged import PagedCache
from warmchat.errors import Unsuitable
from warmchat.runners.hf.internals import other_layer_kinds, rope_settings, slides, swap_attention
from warmchat.runners.hf.paged_attention import AttentionBatch, ReferenceAttention, paged_attention
from warmchat.runners.hf.pool import PAGE, KVLayout, Pool
from warmchat.runners.hf.torch_model import TorchOutput, device_errors, model_inputs, step_sizes
from warmchat.runners.interface import Segment, StepOutput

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
        self._kv_layout, first = KVLayout(), [Segment([0], 0, [0])]
        try:
            with torch.inference_mode():
                self._run_model(step := ReferenceAttention(first, self._kv_layout, device), model_inputs(model, first))
        except Exception:
            self.close()
            raise
        self._widest_group, self._pool = step.widest_group, Pool(self._kv_layout, 1)
        self.token_bytes = self._pool.page_bytes // PAGE

    def open_cache(self, memory: int) -> Cache:
        pages = memory // (self.token_bytes * PAGE)
        self._pool = Pool(self._kv_layout, max(1, pages))
        return PagedCache(pages, self._pool)

    def rope_variant(self, length: int) -> int:
        return 0

    @torch.inference_mode()
    def submit(self, batch: Sequence[Segment]) -> StepOutput:
        with device_errors(self.device):
            return TorchOutput(self._run_reference(batch))

    def close(self) -> None:
        swap_attention(self._model, self._stock_attention)

    def _run_reference(self, batch: Sequence[Segment]) -> torch.Tensor:
        return self._run_model(ReferenceAttention(batch, self._pool, self.device), model_inputs(self._model, batch))

    def _run_model(self, step: AttentionBatch, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        logits: torch.Tensor = self._model(**inputs, use_cache=False, warmchat_step=step).logits[0]
        if not step.calls:
            raise Unsuitable("the model does not use transformers' attention interface")
        if not step.saw_window and slides(self._model.config):
            raise Unsuitable("the model's sliding window lives only in its mask")
        return logits
