"""Runs a sentence-transformers model: transformers' encoder, then pooling, dense layers and normalisation."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Encoding
from transformers import AutoModel, AutoModelForTextEncoding

from warmchat.errors import StartupError, first_line
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.files import folder as files
from warmchat.models.files.sentence_modules import SentenceModules, read_modules
from warmchat.models.tokenizer.loading import load_tokenizer
from warmchat.models.weights.safetensors import read_tensor

Step = Callable[[torch.Tensor], torch.Tensor]

ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid")
POOLERS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {  # of a text's rows and their positions
    "cls": lambda rows, _: rows[0],
    "lasttoken": lambda rows, _: rows[-1],
    "max": lambda rows, _: rows.amax(0),
    "mean": lambda rows, _: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": lambda rows, positions: (positions + 1) @ rows / (positions + 1).sum(),
}
CHARACTERS_PER_TOKEN = 64  # more of a text than this cannot matter, and is not tokenised


def _dense_layer(folder: Path, device: str) -> Step:
    config = files.read_json(folder / files.CONFIG)
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in ACTIVATIONS or config.get("use_residual"):
        raise ValueError(f"{folder.name} has a residual, or an activation other than {', '.join(ACTIVATIONS)}")
    layer = torch.nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    names = layer.state_dict()
    layer.load_state_dict({name: read_tensor(folder / files.WEIGHTS, f"linear.{name}") for name in names})
    return torch.nn.Sequential(layer, getattr(torch.nn, activation)()).to(device)


def _load_transformer(checkpoint: Checkpoint, device: str) -> Any:
    auto_class = AutoModelForTextEncoding if checkpoint.quirks.embeds_with_encoder else AutoModel
    model, report = auto_class.from_pretrained(
        checkpoint.folder, dtype=torch.float32, trust_remote_code=False, use_safetensors=True, output_loading_info=True
    )
    if missing := [name for name in report["missing_keys"] if not name.startswith("pooler.")]:  # which is never used
        raise ValueError(f"its weights lack {min(missing)}")
    return model.to(device).eval()


class SentenceEncoder:
    """Any thread may call its methods."""

    def __init__(self, model: Any, tokenizer: Any, modules: SentenceModules, steps: list[Step]) -> None:
        self._model, self._tokenizer, self.modules, self._steps = model, tokenizer.backend_tokenizer, modules, steps
        self._special_ids, self._padding = set(tokenizer.all_special_ids), tokenizer.pad_token_id or 0
        positions = getattr(model.config, "max_position_embeddings", tokenizer.model_max_length)
        self.context: int = modules.max_tokens or min(tokenizer.model_max_length, positions)
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(self.context, direction=tokenizer.truncation_side)
        self.dimensions = self.encode(self.tokenize(["a"], ""), "").shape[1]

    @classmethod
    def load(cls, checkpoint: Checkpoint, device: str) -> Self:
        modules, tokenizer = read_modules(checkpoint), load_tokenizer(checkpoint)
        normalise = partial(torch.nn.functional.normalize, dim=-1)
        try:
            steps = [_dense_layer(folder, device) if folder else normalise for folder in modules.after_pooling]
            return cls(_load_transformer(checkpoint, device), tokenizer, modules, steps)
        except Exception as error:  # a family's code can fail in any way on files that it was not written for
            raise StartupError(f"cannot load {checkpoint.name}: {first_line(error)}") from error

    @property
    def normalises(self) -> bool:
        return self.modules.after_pooling[-1:] == [None]

    def tokenize(self, texts: Sequence[str], prompt: str) -> list[list[int]]:
        """A text that is longer than the context is cut."""
        return [encoding.ids or [self._padding] for encoding in self._encodings(texts, prompt)]

    def is_cut(self, text: str, prompt: str) -> bool:
        """Whether `tokenize` leaves some of the text out."""
        return len(text) > self.context * CHARACTERS_PER_TOKEN or bool(self._encodings([text], prompt)[0].overflowing)

    @torch.inference_mode()
    def encode(self, batch: Sequence[list[int]], prompt: str) -> NDArray[np.float32]:
        """`batch` is from `tokenize`, with the same prompt."""
        device, longest = self._model.device, max(map(len, batch))
        ids = torch.tensor([tokens + [self._padding] * (longest - len(tokens)) for tokens in batch], device=device)
        positions = torch.arange(longest, device=device, dtype=torch.float32)
        mask = positions < torch.tensor([[len(tokens)] for tokens in batch], device=device)
        hidden = self._model(input_ids=ids, attention_mask=mask.long()).last_hidden_state
        pooled, skipped = [], 0 if self.modules.pools_prompt else self._prompt_length(prompt)
        for rows, tokens in zip(hidden, batch, strict=True):
            own = slice(min(skipped, len(tokens) - 1), len(tokens))
            pooled.append(torch.cat([POOLERS[mode](rows[own], positions[own]) for mode in self.modules.pooling]))
        vectors = torch.stack(pooled)
        for step in self._steps:
            vectors = step(vectors)
        return vectors.cpu().numpy()

    def _encodings(self, texts: Sequence[str], prompt: str) -> list[Encoding]:
        whole = [prompt + text[: self.context * CHARACTERS_PER_TOKEN] for text in texts]
        return list(self._tokenizer.encode_batch([text.lower() if self.modules.lower_case else text for text in whole]))

    def _prompt_length(self, prompt: str) -> int:
        tokens = self.tokenize([""], prompt)[0]
        return len(tokens) - (tokens[-1] in self._special_ids) if prompt else 0
