"""The packed runner: transformers' model, with all sequences packed into one, and attention over our pages."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from transformers import AttentionInterface

from warmchat.cache.interface import Cache
from warmchat.cache.paged import PagedCache
from warmchat.errors import Unsuitable
from warmchat.models.spec.families import optional_spec
from warmchat.runners.batch import FlatBatch, flatten
from warmchat.runners.hf.given_inputs import passed_inputs
from warmchat.runners.hf.internals import (
    has_sliding_window,
    other_layer_kinds,
    rope_settings,
    rotary_modules,
    swap_attention,
)
from warmchat.runners.hf.paged_attention import AttentionBatch, ReferenceAttention, paged_attention
from warmchat.runners.hf.pool import PAGE, KVLayout, Pool
from warmchat.runners.hf.rotations import Rotations, rope_replaced
from warmchat.runners.hf.torch_model import TorchOutput, device_errors, model_inputs, step_sizes
from warmchat.runners.interface import ImageInput, Segment, StepOutput

ATTENTION = "warmchat"
OWN_ATTENTION = "the model does not use transformers' attention interface"


def packing_obstacle(config: Any) -> str | None:
    """Why packing would be silently wrong for this model, if its config shows that it would."""
    if kinds := other_layer_kinds(config):
        return f"it has {', '.join(sorted(kinds))} layers"
    kinds = {rope["rope_type"] for rope in rope_settings(config)}
    if "dynamic" in kinds or ("longrope" in kinds and not optional_spec(config)):
        return "its RoPE depends on the batch's largest position"
    return None


class PackedRunner:
    name = "packed"
    image_inputs: Collection[ImageInput] = ()
    state_bytes = 0

    def __init__(self, model: Any, device: str, precision: str) -> None:
        self.device, self.precision = device, precision
        self.step_tokens, self.shared_step_tokens = step_sizes(device)
        self.vocabulary: int = model.get_input_embeddings().num_embeddings
        self._model = model
        AttentionInterface.register(ATTENTION, paged_attention)
        self._stock_attention = swap_attention(model, ATTENTION)
        self._spec = optional_spec(model.config)
        self._sees_spans = [attention.sees_spans for attention in self._spec.attentions] if self._spec else []
        self.image_inputs: Collection[ImageInput] = [*passed_inputs(self._spec), "spans"] if self._spec else []
        is_long_rope = self._spec and self._spec.long_rope_after
        self._long_rope = Rotations(self._spec.ropes[0], model.device) if self._spec and is_long_rope else None
        # A config may carry a window that its family ignores, which only a spec can tell.
        self._has_window = (
            any(attention.window for attention in self._spec.attentions)
            if self._spec
            else has_sliding_window(model.config)
        )
        self._rotaries = rotary_modules(model)
        self.kv_layout = KVLayout()
        try:
            if model.config._attn_implementation != ATTENTION:
                raise Unsuitable(OWN_ATTENTION)
            with torch.inference_mode():
                self.run_reference(flatten([Segment([0], 0, [0])], PAGE), self.kv_layout)
        except Exception:
            self.close()
            raise
        self.pool = Pool(self.kv_layout, 1)
        self.token_bytes = self.pool.page_bytes // PAGE

    def open_cache(self, memory: int) -> Cache:
        pages = memory // (self.token_bytes * PAGE)
        self.pool = Pool(self.kv_layout, max(1, pages))
        return PagedCache(pages, self.pool)

    def rope_variant(self, length: int) -> int:
        return self._spec.rope_variant(length) if self._spec else 0

    @torch.inference_mode()
    def submit(self, batch: Sequence[Segment]) -> StepOutput:
        with device_errors(self.device):
            return TorchOutput(self.run_reference(flatten(batch, PAGE)))

    def close(self) -> None:
        swap_attention(self._model, self._stock_attention)

    def run_reference(self, batch: FlatBatch, kv_layout: KVLayout | None = None) -> torch.Tensor:
        """If a `kv_layout` is given, it takes the pool's place, and records the layers' shapes."""
        step, variants = (
            ReferenceAttention(batch, kv_layout or self.pool, self.device, self._sees_spans),
            torch.tensor(batch.rope_variants),
        )
        return self.run_model(step, model_inputs(self._model, batch), variants)

    def run_model(
        self, step: AttentionBatch, inputs: dict[str, torch.Tensor], rope_variants: torch.Tensor
    ) -> torch.Tensor:
        rotations = self._long_rope(inputs["position_ids"][0], rope_variants) if self._long_rope else None
        with nullcontext() if rotations is None else rope_replaced(self._rotaries, rotations):
            logits: torch.Tensor = self._model(**inputs, use_cache=False, warmchat_step=step).logits[0]
        if not step.calls:
            raise Unsuitable(OWN_ATTENTION)
        if not step.saw_window and self._has_window:
            raise Unsuitable("the model's sliding window lives only in its mask")
        return logits
