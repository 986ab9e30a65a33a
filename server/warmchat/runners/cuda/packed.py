"""The CUDA runner for any model that the packed runner takes: transformers' own layers, around our attention."""

from typing import Any

from torch import Tensor

from warmchat.cache.interface import Cache
from warmchat.runners.batch import FlatBatch
from warmchat.runners.cuda.layout import BatchArrays, Bucket
from warmchat.runners.cuda.ops.attention import KernelAttention
from warmchat.runners.cuda.runner import CudaRunner
from warmchat.runners.cuda.steps import Overrides, Rows
from warmchat.runners.hf.given_inputs import model_input
from warmchat.runners.hf.internals import skip_padding_warning
from warmchat.runners.hf.packed import PackedRunner


class PackedCudaRunner(CudaRunner):
    state_bytes = 0

    def __init__(self, model: Any, device: str, precision: str) -> None:
        self._model, self._packed = model, (packed := PackedRunner(model, device, precision))
        self.vocabulary, self.token_bytes = packed.vocabulary, packed.token_bytes
        self.image_inputs = packed.image_inputs
        max_positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        super().__init__(device, precision, packed.kv_layout, max_positions)
        skip_padding_warning(model)

    def open_cache(self, memory: int) -> Cache:
        self._make_way_for_cache()
        return self._packed.open_cache(memory)

    def rope_variant(self, length: int) -> int:
        return self._packed.rope_variant(length)

    def close(self) -> None:
        self._forget_graphs()
        self._packed.close()

    def _run(self, batch: FlatBatch, tokens: Tensor | None) -> Rows:
        # Our attention kernel is causal, and a bucket has one position for each token.
        uses_kernel = self.parts["attention"] and not (batch.leads or batch.axis_positions)
        return super()._run(batch, tokens) if uses_kernel else Rows(self._packed.run_reference(batch))

    def _forward(self, bucket: Bucket, fields: BatchArrays[Tensor], overrides: Overrides) -> Rows:
        given = model_input(self._model, fields.tokens.long()[None], overrides)
        given |= {"position_ids": fields.rope_positions.long()[None], "logits_to_keep": fields.logits_indices.long()}
        attention = KernelAttention(self._packed.pool, bucket, fields)
        return Rows(self._packed.run_model(attention, given, fields.rope_variants))
