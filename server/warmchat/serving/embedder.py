"""Serves a loaded embedding model, in batches that take turns with the chat models' steps."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from warmchat.engine.device_lock import DeviceLock
from warmchat.errors import StartupError
from warmchat.metrics import Metrics
from warmchat.models.progress import Progress
from warmchat.runners.threads import default_threads
from warmchat.serving.pool.budget import Share
from warmchat.settings import Settings
from warmchat.workers import Workers

if TYPE_CHECKING:
    from warmchat.models.checkpoint import Checkpoint
    from warmchat.runners.hf.sentence_encoder import SentenceEncoder

BATCH_TOKENS = 512  # including any padding; it is small because running replies wait for each batch
LEAST_FUSED_TOKENS = 16  # that a text counts as on the fused kernels, since each takes a page of KV
TOKENIZED_AT_ONCE = 64
QUERY_CHARACTERS = 512  # one text within this takes a single trip to a worker, as a trip is much of its time


class TextTooLong(Exception):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.index = index


def load_embedder(settings: Settings, progress: Progress, share: Share | None) -> "SentenceEncoder":
    if settings.engine:
        raise StartupError("this server has no embeddings, as an outside engine computes its model")
    # Imported here, so that the server can listen before torch has been imported.
    from warmchat.models.files.sentence_modules import is_embedding_model
    from warmchat.runners.hf.sentence_encoder import SentenceEncoder, can_fuse
    from warmchat.serving.load.cpu_fallback import on_gpu_or_cpu
    from warmchat.serving.load.loading import find_model
    from warmchat.serving.load.memory_plan import MemoryPlan, ModelMemory, reserve
    from warmchat.serving.load.plan import check_fit, find_room
    from warmchat.serving.load.weight_memory import encoder_bytes

    def check(checkpoint: "Checkpoint") -> None:
        if not is_embedding_model(checkpoint):
            raise StartupError(f"{checkpoint.name} is not a sentence-transformers model: it has no modules.json")

    def load(settings: Settings, share: Share | None) -> SentenceEncoder:
        room = find_room(settings, share)
        check(checkpoint := find_model(settings, progress, room, share, check))
        may_fuse = can_fuse(checkpoint, room.device, settings.precision)
        size = encoder_bytes(checkpoint, may_fuse=may_fuse)
        check_fit(plan := MemoryPlan(room, ModelMemory(checkpoint.name, size)))
        reserve(plan, share)
        progress("Loading weights", 0, 0)
        return SentenceEncoder.load(checkpoint, room.device, settings.threads or default_threads(), may_fuse=may_fuse)

    return on_gpu_or_cpu(load, settings, share)[0]


def _padded_batches(tokens: Sequence[list[int]]) -> Iterator[list[int]]:
    """Indices of texts of about the same length, so that little is padding."""
    batch: list[int] = []
    for index in sorted(range(len(tokens)), key=lambda index: len(tokens[index])):
        if batch and (len(batch) + 1) * len(tokens[index]) > BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(index)
    yield batch


def _fused_batches(tokens: Sequence[list[int]]) -> Iterator[list[int]]:
    batch: list[int] = []
    total = 0
    for index, size in enumerate(max(len(each), LEAST_FUSED_TOKENS) for each in tokens):
        if batch and total + size > BATCH_TOKENS:
            yield batch
            batch, total = [], 0
        batch.append(index)
        total += size
    yield batch


class Embedder:
    def __init__(
        self, encoder: "SentenceEncoder", name: str, device: DeviceLock, workers: Workers, metrics: Metrics
    ) -> None:
        self.encoder, self.name, self._device, self._workers = encoder, name, device, workers
        self._embedded_tokens = metrics.embedded.labels(name)

    async def embed(
        self, owner: str, texts: Sequence[str], prompt: str, *, may_cut: bool
    ) -> tuple[list[NDArray[np.float32]], int]:
        """A vector for each text with `prompt` before it, and the count of all their tokens. Raises `TextTooLong`."""
        run, tokens = partial(self._workers.run, owner), list[list[int]]()

        def tokenize(some: Sequence[str]) -> list[list[int]]:
            for each in self.encoder.tokenize(some, prompt):
                if each.is_cut and not may_cut:
                    raise TextTooLong(len(tokens))
                tokens.append(each.tokens)
            return tokens

        vectors: dict[int, NDArray[np.float32]] = {}
        if len(texts) == 1 and len(texts[0]) <= QUERY_CHARACTERS:
            [vectors[0]] = await run(lambda: self._encode(tokenize(texts), prompt))
        else:
            for start in range(0, len(texts), TOKENIZED_AT_ONCE):
                await run(partial(tokenize, texts[start : start + TOKENIZED_AT_ONCE]))
            for batch in (_fused_batches if self.encoder.is_fused else _padded_batches)(tokens):
                rows = await run(partial(self._encode, [tokens[index] for index in batch], prompt))
                vectors.update(zip(batch, rows, strict=True))
        self._embedded_tokens.inc(count := sum(map(len, tokens)))
        return [vectors[index] for index in range(len(texts))], count

    def close(self) -> None:
        """Its encoder's threads end when that is freed."""

    def _encode(self, batch: list[list[int]], prompt: str) -> NDArray[np.float32]:
        with self._device.turn():
            return self.encoder.encode(batch, prompt)
