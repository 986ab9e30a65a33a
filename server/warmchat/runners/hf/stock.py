"""The stock runner: transformers' own cache for each session, and one sequence in each forward pass."""

import inspect
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from warmchat.cache.interface import Cache
from warmchat.cache.slots import SlotCache
from warmchat.models.spec.families import optional_spec
from warmchat.runners.batch import flatten
from warmchat.runners.hf.given_inputs import passed_inputs
from warmchat.runners.hf.internals import force_long_rope, long_rope_limit, rotary_modules
from warmchat.runners.hf.shared_kv import copy_sharing_kv
from warmchat.runners.hf.stock_cache import StockCache
from warmchat.runners.hf.torch_model import TorchOutput, device_errors, model_inputs, step_sizes
from warmchat.runners.interface import ImageInput, Segment, StepOutput

# How far before a prompt's end a recurrent state is saved. The near point serves a regenerate, and a reply that is
# tokenised differently next time. The far one serves templates that open a reply with text that history leaves out.
SAVE_POINTS = (16, 1)
OPTIONAL_INPUTS = ("position_ids", "logits_to_keep")
TOKEN_BY_TOKEN_STEPS = (32, 4)  # each token is a forward pass, and a cancel waits for the whole step


def part_of(segment: Segment, first: int, end: int) -> Segment:
    return replace(
        segment,
        tokens=segment.tokens[first:end],
        start=segment.start + first,
        logits=max(0, end - max(first, len(segment.tokens) - segment.logits)),
        embeddings={index - first: vector for index, vector in segment.embeddings.items() if first <= index < end},
        axis_positions={index - first: at for index, at in segment.axis_positions.items() if first <= index < end},
    )


class StockRunner:
    name = "stock"
    image_inputs: Collection[ImageInput] = ()

    def __init__(self, model: Any, device: str, precision: str, *, token_by_token: bool = False) -> None:
        """`token_by_token` is for recurrent layers that can add only one token at a time to an existing state."""
        self.device, self.precision = device, precision
        self.step_tokens, self.shared_step_tokens = TOKEN_BY_TOKEN_STEPS if token_by_token else step_sizes(device)
        self.vocabulary: int = model.get_input_embeddings().num_embeddings
        self.image_inputs: Collection[ImageInput] = passed_inputs(optional_spec(model.config))
        self._model, self._token_by_token = model, token_by_token
        self._parameters = set(inspect.signature(model.forward).parameters)
        self._cache_argument = next(
            (name for name in ("cache", "cache_params") if name in self._parameters), "past_key_values"
        )
        self._rope_limit = long_rope_limit(model.config)
        self._rotaries = rotary_modules(model)
        self._slots: dict[int, StockCache] = {}
        sizes = []
        for start in (0, 2):
            self.submit([Segment([0, 0], start, [0])])
            for _ in SAVE_POINTS:
                self._slots[0].save_state()
            sizes.append(self._slots[0].size())
        self.token_bytes = max(1, (sizes[1] - sizes[0]) // 2)
        self.state_bytes = max(0, sizes[0] - 2 * self.token_bytes)  # what a session costs whatever its length

    def open_cache(self, memory: int) -> Cache:
        self._slots.clear()
        return SlotCache(
            memory // self.token_bytes, -(-self.state_bytes // self.token_bytes), self._rewind, self._clone
        )

    def rope_variant(self, length: int) -> int:
        return int(self._rope_limit is not None and length > self._rope_limit)

    @torch.inference_mode()
    def submit(self, batch: Sequence[Segment]) -> StepOutput:
        with device_errors(self.device):
            return TorchOutput(torch.cat([rows for segment in batch for rows in self._run(segment)]))

    def close(self) -> None:
        self._slots.clear()

    @torch.inference_mode()
    def _rewind(self, slot: int, length: int) -> int:
        kept = self._slots[slot].rewind(length) if length and slot in self._slots else 0
        if not kept:
            self._slots.pop(slot, None)
        return kept

    @torch.inference_mode()
    def _clone(self, source: int, target: int) -> None:
        state = self._slots[source]
        self._slots[target] = copy_sharing_kv(state, state.cache.layers)

    def _run(self, segment: Segment) -> list[torch.Tensor]:
        slot = segment.pages[0]
        if segment.read_only:
            return self._extend(self._slots[slot].copy(segment.start), segment)
        # Take the state out of its slot, so that a failed forward pass leaves no half-written cache there.
        state = self._slots.pop(slot) if segment.start else StockCache(self._model.config)
        rows = self._extend(state, segment)
        self._slots[slot] = state
        return rows

    def _extend(self, state: StockCache, segment: Segment) -> list[torch.Tensor]:
        if state.length != segment.start:
            raise ValueError(f"the cache holds {state.length} tokens and cannot continue from {segment.start}")
        count = len(segment.tokens)
        save_points = (
            set() if state.croppable else {segment.prompt_length - back - segment.start for back in SAVE_POINTS}
        )
        ends = [end for end in range(1, count + 1) if self._token_by_token or end == count or end in save_points]
        rows = []
        for first, end in zip([0, *ends], ends, strict=False):
            rows.append(self._forward(state, part_of(segment, first, end)))
            if end in save_points:
                state.save_state()
        return rows

    def _forward(self, state: StockCache, segment: Segment) -> torch.Tensor:
        inputs = {
            key: value
            for key, value in model_inputs(self._model, flatten([segment])).items()
            if key in self._parameters or key not in OPTIONAL_INPUTS
        }
        with (
            force_long_rope(self._rotaries, self._rope_limit)
            if segment.rope_variant and self._rope_limit
            else nullcontext()
        ):
            logits: torch.Tensor = self._model(**inputs, **{self._cache_argument: state.cache}, use_cache=True).logits
        state.length = segment.end
        return logits[0, logits.shape[1] - segment.logits :]
