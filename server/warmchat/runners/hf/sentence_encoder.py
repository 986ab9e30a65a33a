"""Runs a sentence-transformers model: transformers' encoder, then pooling, dense layers and normalisation."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from transformers import AutoModel, AutoModelForTextEncoding

from warmchat.errors import StartupError, Unsuitable, first_line
from warmchat.heap import release_freed_memory
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.files import folder as files
from warmchat.models.files.sentence_modules import SentenceModules, read_modules
from warmchat.models.tokenizer.loading import load_tokenizer
from warmchat.models.weights.safetensors import read_tensor
from warmchat.runners.choice import KERNEL_PRECISIONS
from warmchat.runners.cpu.kernels.layout import Floats
from warmchat.runners.cpu.kernels.target import unsupported_reason
from warmchat.runners.hf.fused_bert import FusedBert

log = logging.getLogger(__name__)

Transformer = Callable[[Sequence[list[int]]], list[Floats]]  # from some texts' tokens to each one's last hidden states
Step = Callable[[Floats], Floats]

ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid")
POOLERS: dict[str, Callable[[Floats, Floats], Floats]] = {  # of a text's rows and their positions
    "cls": lambda rows, _: rows[0],
    "lasttoken": lambda rows, _: rows[-1],
    "max": lambda rows, _: rows.max(0),
    "mean": lambda rows, _: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": lambda rows, positions: np.average(rows, 0, positions + 1),
}
CHARACTERS_PER_TOKEN = 64  # more of a text than this cannot matter, and is not tokenised

# What `int8` must reach on the texts below, as cosines with the vectors from floats. Among thousands of other texts the
# largest error was three times the mean of these. Very short ones are the hardest, as their errors do not average out.
LEAST_COSINE, LEAST_MEAN_COSINE = 0.999, 0.9997
CHECKED_TEXTS = (
    "",
    "Hi",
    "cat",
    "1984",
    "right.",
    "When does the last train leave?",
    "def area(radius):\n    return 3.14159 * radius ** 2  # m², ±0.5%",
    "Über den Wolken. 今日は晴れです。 Завтра будет дождь.",
    "The river rose for three days, and the town moved its market up the hill, where it has stayed ever since. " * 6,
)


class Tokenized(NamedTuple):
    tokens: list[int]
    is_cut: bool  # the text is longer than the context, and the tokens leave some of it out


def _normalise(vectors: Floats) -> Floats:
    unit: Floats = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return unit


def _dense_layer(folder: Path) -> Step:
    config = files.read_json(folder / files.CONFIG)
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in ACTIVATIONS or config.get("use_residual"):
        raise ValueError(f"{folder.name} has a residual, or an activation other than {', '.join(ACTIVATIONS)}")
    layer = torch.nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    names = layer.state_dict()
    layer.load_state_dict({name: read_tensor(folder / files.WEIGHTS, f"linear.{name}") for name in names})
    dense = torch.nn.Sequential(layer, getattr(torch.nn, activation)()).requires_grad_(False)
    return lambda vectors: dense(torch.from_numpy(vectors)).numpy()


def can_fuse(checkpoint: Checkpoint, device: str, precision: str) -> bool:
    """Whether the fused kernels are worth trying, with this `--precision`. Its load still checks them."""
    is_wanted = device == "cpu" and precision in ("auto", *KERNEL_PRECISIONS)
    return is_wanted and checkpoint.quirks.has_bert_layers and not unsupported_reason()


def _load_transformer(checkpoint: Checkpoint, device: str) -> Any:
    auto_class = AutoModelForTextEncoding if checkpoint.quirks.embeds_with_encoder else AutoModel
    model, report = auto_class.from_pretrained(
        checkpoint.folder, dtype=torch.float32, trust_remote_code=False, use_safetensors=True, output_loading_info=True
    )
    if missing := [name for name in report["missing_keys"] if not name.startswith("pooler.")]:  # which is never used
        raise ValueError(f"its weights lack {min(missing)}")
    return model.to(device).eval()


@torch.inference_mode()
def _run_on_floats(model: Any, padding: int, batch: Sequence[list[int]]) -> list[Floats]:
    lengths, longest = list(map(len, batch)), max(map(len, batch))
    ids = torch.tensor([tokens + [padding] * (longest - len(tokens)) for tokens in batch], device=model.device)
    mask = torch.arange(longest, device=model.device) < torch.tensor(lengths, device=model.device)[:, None]
    hidden = model(input_ids=ids, attention_mask=mask.long()).last_hidden_state.cpu().numpy()
    return [rows[:length] for rows, length in zip(hidden, lengths, strict=True)]


class SentenceEncoder:
    """Any thread may call its methods, but only one at a time `encode`."""

    def __init__(self, model: Any, tokenizer: Any, modules: SentenceModules, steps: list[Step]) -> None:
        self._tokenizer, self.modules, self._steps = tokenizer.backend_tokenizer, modules, steps
        self._special_ids, self._padding = set(tokenizer.all_special_ids), tokenizer.pad_token_id or 0
        self._transformer: Transformer = partial(_run_on_floats, model, self._padding)
        positions = getattr(model.config, "max_position_embeddings", tokenizer.model_max_length)
        self.context: int = modules.max_tokens or min(tokenizer.model_max_length, positions)
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(self.context, direction=tokenizer.truncation_side)
        self.dimensions = self._encode_each(["a"]).shape[1]

    @classmethod
    def load(cls, checkpoint: Checkpoint, device: str, threads: int, *, may_fuse: bool) -> Self:
        modules, tokenizer = read_modules(checkpoint), load_tokenizer(checkpoint)
        try:
            steps = [_dense_layer(folder) if folder else _normalise for folder in modules.after_pooling]
            encoder = cls(model := _load_transformer(checkpoint, device), tokenizer, modules, steps)
        except Exception as error:  # a family's code can fail in any way on files that it was not written for
            raise StartupError(f"cannot load {checkpoint.name}: {first_line(error)}") from error
        if may_fuse:
            sample = [each.tokens for each in encoder.tokenize(CHECKED_TEXTS, "")]
            try:
                encoder._switch_to(FusedBert(model, sample, threads))
            except Unsuitable as error:
                log.info("An embedding model runs on floats, as %s", error, extra={"model": checkpoint.name})
            del model
            release_freed_memory()
        return encoder

    @property
    def is_fused(self) -> bool:
        """If so, its batches are not padded."""
        return isinstance(self._transformer, FusedBert)

    @property
    def normalises(self) -> bool:
        return self.modules.after_pooling[-1:] == [None]

    def tokenize(self, texts: Sequence[str], prompt: str) -> list[Tokenized]:
        most = self.context * CHARACTERS_PER_TOKEN
        whole = [prompt + text[:most] for text in texts]
        encodings = self._tokenizer.encode_batch_fast(list(map(str.lower, whole)) if self.modules.lower_case else whole)
        return [
            Tokenized(encoding.ids or [self._padding], len(text) > most or bool(encoding.overflowing))
            for text, encoding in zip(texts, encodings, strict=True)
        ]

    def encode(self, batch: Sequence[list[int]], prompt: str) -> Floats:
        """`batch` has tokens from `tokenize`, with the same prompt."""
        pooled, skipped = [], 0 if self.modules.pools_prompt else self._prompt_length(prompt)
        for rows in self._transformer(batch):
            first = min(skipped, len(rows) - 1)
            positions = np.arange(first, len(rows), dtype=np.float32)
            pooled.append(np.concatenate([POOLERS[mode](rows[first:], positions) for mode in self.modules.pooling]))
        vectors = np.stack(pooled)
        for step in self._steps:
            vectors = step(vectors)
        return vectors

    def _switch_to(self, transformer: Transformer) -> None:
        """Raises `Unsuitable`, and keeps the present one, unless the new one gives nearly the same vectors."""
        expected, present = self._encode_each(CHECKED_TEXTS), self._transformer
        self._transformer = transformer
        cosines = (_normalise(self._encode_each(CHECKED_TEXTS)) * _normalise(expected)).sum(1)
        if not (cosines.min() >= LEAST_COSINE and cosines.mean() >= LEAST_MEAN_COSINE):  # a NaN fails too
            self._transformer = present
            raise Unsuitable(f"int8 gives a cosine of only {cosines.min():.4f} with them")

    def _encode_each(self, texts: Sequence[str]) -> Floats:
        return np.concatenate([self.encode([each.tokens], "") for each in self.tokenize(texts, "")])

    def _prompt_length(self, prompt: str) -> int:
        tokens = self.tokenize([""], prompt)[0].tokens
        return len(tokens) - (tokens[-1] in self._special_ids) if prompt else 0
