"""The stock runner for encoder-decoder models.

A sequence is the encoder's input, then the id `vocabulary`, then the decoder's tokens. Each encoder position depends
on all the others, so a prefix's KV is of no use to a longer prompt, and nothing is kept once its turn ends.
"""

import inspect
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import DynamicCache, EncoderDecoderCache

from warmchat.cache.interface import Cache
from warmchat.cache.slots import SlotCache
from warmchat.errors import Unsuitable
from warmchat.runners.hf.given_inputs import model_input
from warmchat.runners.hf.shared_kv import copy_sharing_kv
from warmchat.runners.hf.torch_model import TorchOutput, device_errors, step_sizes
from warmchat.runners.interface import ImageInput, Segment, StepOutput


@dataclass(slots=True)
class _State:
    source: Segment  # the encoder's input so far
    length: int = 0
    encoded: Any = None  # the encoder's output, once its input has ended
    cache: Any = None

    @property
    def layers(self) -> list[Any]:
        if self.cache is None:
            return []
        return [*self.cache.self_attention_cache.layers, *self.cache.cross_attention_cache.layers]

    @property
    def size(self) -> int:
        kv = sum(layer.keys.nbytes + layer.values.nbytes for layer in self.layers)
        return int(kv + self.encoded.last_hidden_state.nbytes)


def decoder_opening(model: Any) -> list[int]:
    """What `generate()` has in the decoder before it first chooses a token."""
    config = model.generation_config
    start = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
    if not isinstance(start, int):
        raise Unsuitable("its config has no decoder_start_token_id")
    return [start] if config.forced_bos_token_id is None else [start, config.forced_bos_token_id]


@torch.inference_mode()
def uncached_decoder_logits(model: Any, source: Sequence[int], target: Sequence[int]) -> NDArray[np.float32]:
    """The plain forward pass's row for each token of `target`."""
    rows = [torch.tensor([tokens], device=model.device) for tokens in (source, [*decoder_opening(model), *target])]
    logits = model(input_ids=rows[0], decoder_input_ids=rows[1], use_cache=False).logits
    return TorchOutput(logits[0, -len(target) :]).collect()


class Seq2SeqRunner:
    state_bytes = 0
    name = "stock"
    image_inputs: Collection[ImageInput] = ()

    def __init__(self, model: Any, device: str, precision: str) -> None:
        self.device, self.precision = device, precision
        self.step_tokens, self.shared_step_tokens = step_sizes(device)
        self.vocabulary: int = model.get_output_embeddings().out_features
        self._model, self._encoder, self._opening = model, model.get_encoder(), decoder_opening(model)
        self._cache_argument = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self._slots: dict[int, _State] = {}
        least, longer_source, longer_target = (self._size_of(*lengths) for lengths in ((1, 0), (2, 0), (1, 1)))
        self.token_bytes = max(longer_source, longer_target) - least

    def open_cache(self, memory: int) -> Cache:
        self._slots.clear()
        return SlotCache(memory // self.token_bytes, len(self._opening) - 1, self._drop, self._clone)

    def rope_variant(self, length: int) -> int:
        return 0

    @torch.inference_mode()
    def submit(self, batch: Sequence[Segment]) -> StepOutput:
        """The encoder's positions predict nothing: any rows that are wanted of them are zeros."""
        with device_errors(self.device):
            return TorchOutput(torch.cat([self._run(segment) for segment in batch]))

    def close(self) -> None:
        self._slots.clear()

    def _size_of(self, source: int, target: int) -> int:
        self.submit([Segment([*[0] * source, self.vocabulary, *[0] * target], 0, [0])])
        return self._slots.pop(0).size

    def _drop(self, slot: int, _length: int) -> int:
        self._slots.pop(slot, None)
        return 0

    def _clone(self, source: int, target: int) -> None:
        state = self._slots[source]
        self._slots[target] = replace(state, cache=copy_sharing_kv(state.cache, state.layers))

    def _run(self, segment: Segment) -> torch.Tensor:
        if segment.read_only:
            raise ValueError("an encoder-decoder model cannot score its prompt")
        slot = segment.pages[0]
        # Take the state out of its slot, so that a failed forward pass leaves no half-written cache there.
        state = self._slots.pop(slot) if segment.start else _State(Segment([], 0, []))
        if state.length != segment.start:
            raise ValueError(f"the cache holds {state.length} tokens and cannot continue from {segment.start}")
        target = self._take_source(state, segment) if state.encoded is None else segment.tokens
        rows = torch.zeros((segment.logits, self.vocabulary), device=self.device)
        if target:
            logits = self._decode(state, target)
            count = min(segment.logits, segment.end - len(state.source.tokens))
            rows[len(rows) - count :] = logits[len(logits) - count :]
        state.length = segment.end
        self._slots[slot] = state
        return rows

    def _take_source(self, state: _State, segment: Segment) -> Sequence[int]:
        """Hold the encoder's part of `segment`, and run the encoder if it ends there. Returns the decoder's part."""
        tokens = list(segment.tokens)
        end = tokens.index(self.vocabulary) if self.vocabulary in tokens else len(tokens)
        embeddings = {segment.start + index: vector for index, vector in segment.embeddings.items()}
        state.source = replace(
            state.source,
            tokens=[*state.source.tokens, *tokens[:end]],
            embeddings={**state.source.embeddings, **embeddings},
        )
        if end == len(tokens):
            return []
        ids = torch.tensor([state.source.tokens], device=self.device)
        state.encoded = self._encoder(**model_input(self._encoder, ids, state.source.embeddings))
        state.cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        return [*self._opening, *tokens[end + 1 :]]

    def _decode(self, state: _State, tokens: Sequence[int]) -> torch.Tensor:
        logits: torch.Tensor = self._model(
            encoder_outputs=state.encoded,
            decoder_input_ids=torch.tensor([tokens], device=self.device),
            use_cache=True,
            **{self._cache_argument: state.cache},
        ).logits[0]
        return logits
