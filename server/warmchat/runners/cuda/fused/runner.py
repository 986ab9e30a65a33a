"""The CUDA runner for a family that has a `ModelSpec`. It needs none of transformers' model code."""

import torch
from torch import Tensor

from warmchat.cache.hybrid import HybridCache, split_memory
from warmchat.cache.interface import Cache
from warmchat.cache.paged import PagedCache
from warmchat.runners.batch import FlatBatch
from warmchat.runners.cuda.fused.model import FusedModel
from warmchat.runners.cuda.fused.pages import kv_layout, sparsity
from warmchat.runners.cuda.layout import BatchArrays, Bucket
from warmchat.runners.cuda.ops.attention import KernelAttention
from warmchat.runners.cuda.ops.recurrent import KernelRecurrence
from warmchat.runners.cuda.runner import CudaRunner, Overrides
from warmchat.runners.hf.pool import PAGE, Pool, TensorPages

STATE_SHARE = 0.5  # of the cache's memory: every running sequence holds two or three states, and there may be hundreds


class FusedCudaRunner(CudaRunner):
    image_inputs = ("axes", "spans", "deepstack")

    def __init__(self, model: FusedModel, device: str, precision: str) -> None:
        self._model, spec = model, model.spec
        self._kv_layout = kv_layout(spec, model.device, model.dtype)
        super().__init__(device, precision, self._kv_layout, None, sparsity(spec))
        self.parts |= {"attention": True, "layers": True}
        self.vocabulary = spec.vocabulary
        self.state_bytes = 4 * model.state_floats
        self._pool, self._states = Pool(self._kv_layout, 1), self._new_states(1)
        self.token_bytes = self._pool.page_bytes // PAGE

    def open_cache(self, memory: int) -> Cache:
        self._make_way_for_cache()
        pages, slots = split_memory(memory, self.token_bytes * PAGE, self.state_bytes, int(STATE_SHARE * memory))
        self._pool, self._states = Pool(self._kv_layout, max(1, pages)), self._new_states(slots)
        if not slots:
            return PagedCache(pages, self._pool)
        return HybridCache(pages, self._pool, slots, TensorPages(self._states, "states of the fused layers"))

    def rope_variant(self, length: int) -> int:
        return self._model.spec.rope_variant(length)

    def close(self) -> None:
        self._forget_graphs()

    def _new_states(self, slots: int) -> Tensor:
        return torch.empty((slots, self.state_bytes // 4), dtype=torch.float32, device=self._device)

    def _run(self, batch: FlatBatch, tokens: Tensor | None) -> Tensor:
        if self.state_bytes:
            batch.add_states(len(self._states))
        for look_up in self._model.ngram_lookups:
            if tokens is not None:  # the host needs the ids, so it waits for the step before
                batch.tokens, tokens = tokens.tolist(), None
            look_up(batch, self._states)
        return super()._run(batch, tokens)

    def _forward(self, bucket: Bucket, fields: BatchArrays[Tensor], overrides: Overrides) -> Tensor:
        attention = KernelAttention(self._pool, bucket, fields)
        return self._model(attention, KernelRecurrence(self._states, bucket, fields), overrides)
