"""The fused CPU runner: quantised weights, pages of integer codes, and one compiled call for each step."""

from collections.abc import Sequence

import numpy as np

from warmchat.cache.hybrid import HybridCache, split_memory
from warmchat.cache.interface import Cache
from warmchat.cache.paged import PagedCache
from warmchat.models.spec.draft_head import MtpSpec
from warmchat.runners.batch import flatten
from warmchat.runners.cpu.compiled_model import STEP_TOKENS, CompiledModel
from warmchat.runners.cpu.draft_heads import AssistantHead, FusedHead, MtpHead, Vectors
from warmchat.runners.cpu.kernels.layout import aligned_zeros
from warmchat.runners.cpu.kernels.target import BLOCK, PAGE, padded
from warmchat.runners.cpu.kernels.thread_pool import ThreadPool
from warmchat.runners.cpu.layer_inputs import layer_inputs
from warmchat.runners.cpu.packed_model import PackedModel
from warmchat.runners.cpu.pages import FusedPages
from warmchat.runners.cpu.states import FusedStates, slot_floats
from warmchat.runners.interface import HostOutput, Segment, StepOutput, TreeRunner

TOUCHED_BYTES = 128 << 20  # of the pool, at the start


class FusedRunner(TreeRunner):
    name = "fused"
    device = "cpu"
    step_tokens = STEP_TOKENS
    shared_step_tokens = 64
    image_inputs = ("axes", "spans", "deepstack")

    def __init__(self, packed: PackedModel, precision: str, threads: int, has_int8_kv: bool = False) -> None:
        self.precision, self.vocabulary = precision, packed.spec.vocabulary
        self.model, self._spec = CompiledModel(packed, ThreadPool(threads), has_int8_kv), packed.spec
        self.token_bytes = 2 * self.model.kv_starts[-1] // PAGE
        self.state_bytes = slot_floats(packed.spec) * 4
        self._operations, self._paged = self.model.arrays.operations, [packed]  # the latter have layers in each page
        self._head: FusedHead | None = None

    def add_head(self, packed: PackedModel, vectors: Vectors) -> FusedHead:
        """Call it before `open_cache`, as a head may add to each page and state. Raises `Unsuitable`."""
        kind = MtpHead if isinstance(packed.spec.draft_head, MtpSpec) else AssistantHead
        own = CompiledModel(packed, self.model.threads, self.model.has_int8_kv)
        self._head = head = kind(own, self.model, vectors)
        if isinstance(head, MtpHead):
            self._paged.append(head.own.packed)
            self.token_bytes += 2 * head.own.kv_starts[-1] // PAGE
            self.state_bytes += self._spec.hidden * 4
            self._operations = self._operations.copy()
            self._operations["for_logits"] = self._operations["logits_only"]  # its KV needs every hidden state
        return head

    def open_cache(self, memory: int) -> Cache:
        pages, slots = split_memory(memory, self.token_bytes * PAGE, self.state_bytes)
        pool = aligned_zeros((pages, self.token_bytes * PAGE // 2), np.uint16)
        # Page faults would otherwise double the wait of the first session that is restored from disk.
        pool[: min(self._spec.max_positions, TOUCHED_BYTES // self.token_bytes) // PAGE] = 0
        states = aligned_zeros((slots, self.state_bytes // 4), np.float32)
        self.model.use_memory(pool, states)
        if self._head:
            self._head.own.use_memory(pool, states)
        specs, digests = [each.spec for each in self._paged], " ".join(each.digest for each in self._paged)
        kv = self._pages = FusedPages(pool, specs, digests, self.model.has_int8_kv)
        return HybridCache(pages, kv, slots, FusedStates(states, kv.layout)) if slots else PagedCache(pages, kv)

    def rope_variant(self, length: int) -> int:
        return self._spec.rope_variant(length)

    def submit(self, batch: Sequence[Segment]) -> StepOutput:
        flat = flatten(batch, PAGE)
        if len(flat.tokens) > (most := self.model.most_tokens if flat.leads else self.step_tokens):
            raise ValueError(f"a step takes at most {most} tokens, got {len(flat.tokens)}")
        if self.state_bytes:
            flat.add_states(len(self.model.arrays.states))
        hidden, inputs = self.model.embed(flat), layer_inputs(self.model.packed, flat, self.model.arrays.states)
        logits = self.model.run(self._operations, flat, hidden, inputs, padded(self.vocabulary))
        return HostOutput(logits[:, : self.vocabulary], self._head.follow(flat, hidden) if self._head else ())

    def takes_leaves(self, start: int, end: int) -> bool:
        """A recurrent state follows one path, and a leaf must share a softmax with the position that it stands for."""
        return not self.state_bytes and start // BLOCK == (end - 1) // BLOCK

    def move_kv(self, pages: Sequence[int], source: int, target: int) -> None:
        self._pages.copy_token(*(pages[at // PAGE] * PAGE + at % PAGE for at in (source, target)))

    def close(self) -> None:
        self.model.threads.close()
