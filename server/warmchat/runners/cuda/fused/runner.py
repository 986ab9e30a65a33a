"""The CUDA runner for a family that has a `ModelSpec`. It needs none of transformers' model code."""

from collections.abc import Sequence

import torch
from torch import Tensor

from warmchat.cache.hybrid import HybridCache, split_memory
from warmchat.cache.interface import Cache
from warmchat.cache.paged import PagedCache
from warmchat.models.spec.model import ModelSpec
from warmchat.runners.batch import FlatBatch
from warmchat.runners.cuda.fused.draft_heads import FusedHead
from warmchat.runners.cuda.fused.draft_steps import DraftSteps
from warmchat.runners.cuda.fused.model import FusedModel
from warmchat.runners.cuda.fused.pages import kv_layers, kv_layout, sparsity
from warmchat.runners.cuda.layout import BatchArrays, Bucket
from warmchat.runners.cuda.ops.attention import KernelAttention
from warmchat.runners.cuda.ops.recurrent import KernelRecurrence
from warmchat.runners.cuda.runner import CudaRunner
from warmchat.runners.cuda.steps import Overrides, Rows
from warmchat.runners.hf.pool import PAGE, Pool, TensorPages
from warmchat.runners.interface import DraftHead

STATE_SHARE = 0.5  # of the cache's memory: every running sequence holds two or three states, and there may be hundreds


class FusedCudaRunner(CudaRunner):
    image_inputs = ("axes", "spans", "deepstack")
    token_bytes: int

    def __init__(self, model: FusedModel, device: str, precision: str) -> None:
        self.model, spec = model, model.spec
        super().__init__(device, precision, kv_layout([spec], model.device, model.dtype), None, sparsity(spec))
        self.parts |= {"attention": True, "layers": True}
        self.vocabulary = spec.vocabulary
        self._drafts: DraftSteps | None = None
        self._lay_out([spec], model.layers.state_floats)

    def add_head(self, head: FusedHead, fingerprint: str) -> DraftHead:
        """Call it before `open_cache`, as a head may add to each page and state."""
        self._drafts = DraftSteps(head, self.model, self._kernels, self.parts, self._on_device)
        self._lay_out([self.model.spec, head.spec], head.states.floats, fingerprint if kv_layers(head.spec) else "")
        return self._drafts

    def remove_head(self) -> None:
        self._drafts = None
        self._lay_out([self.model.spec], self.model.layers.state_floats)

    def warm_up(self) -> None:
        super().warm_up()
        if self._drafts:
            with self._on_device():
                self._drafts.steps.capture_all()

    def open_cache(self, memory: int) -> Cache:
        self._make_way_for_cache()
        pages, slots = split_memory(memory, self.token_bytes * PAGE, self.state_bytes, int(STATE_SHARE * memory))
        self._pool, self._states = Pool(self._kv_layout, max(1, pages)), self._new_states(slots)
        self._pool.layout += self._head_in_pages
        if not slots:
            return PagedCache(pages, self._pool)
        return HybridCache(pages, self._pool, slots, TensorPages(self._states, "states of the fused layers"))

    def rope_variant(self, length: int) -> int:
        return self.model.spec.rope_variant(length)

    def close(self) -> None:
        self._forget_graphs()

    def _lay_out(self, specs: Sequence[ModelSpec], state_floats: int, head_in_pages: str = "") -> None:
        """Size a page and a state, and make one of each. `head_in_pages` keeps different heads' KV files apart."""
        self._make_way_for_cache()
        self._kv_layout, self._head_in_pages = kv_layout(specs, self._device, self.model.dtype), head_in_pages
        self.state_bytes = 4 * state_floats
        self._pool, self._states = Pool(self._kv_layout, 1), self._new_states(1)
        self.token_bytes = self._pool.page_bytes // PAGE

    def _forget_graphs(self) -> None:
        super()._forget_graphs()
        if self._drafts:
            self._drafts.steps.forget_graphs()

    def _new_states(self, slots: int) -> Tensor:
        return torch.empty((slots, self.state_bytes // 4), dtype=torch.float32, device=self._device)

    def _run(self, batch: FlatBatch, tokens: Tensor | None) -> Rows:
        if self.state_bytes:
            batch.add_states(len(self._states))
        for look_up in self.model.layers.ngram_lookups:
            if tokens is not None:  # the host needs the ids, so it waits for the step before
                batch.tokens, tokens = tokens.tolist(), None
            look_up(batch, self._states)
        return super()._run(batch, tokens)

    def _kernels(self, bucket: Bucket, fields: BatchArrays[Tensor]) -> tuple[KernelAttention, KernelRecurrence]:
        return KernelAttention(self._pool, bucket, fields), KernelRecurrence(self._states, bucket, fields)

    def _forward(self, bucket: Bucket, fields: BatchArrays[Tensor], overrides: Overrides) -> Rows:
        return self.model(*self._kernels(bucket, fields), overrides, self._drafts.head.follow if self._drafts else None)
