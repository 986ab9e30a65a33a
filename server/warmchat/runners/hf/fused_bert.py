"""Runs a BERT-like encoder that transformers has loaded on the fused kernels, in `int8` and without padding."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from warmchat.errors import Unsuitable
from warmchat.runners.cpu.encoders.encoder import FusedEncoder
from warmchat.runners.cpu.encoders.layers import EncoderLayer, Linear, Norm
from warmchat.runners.cpu.kernels.layout import Floats


class FusedBert:
    """It calls nothing of torch's, whose threads would then spin on the cores that the kernels need."""

    @torch.inference_mode()
    def __init__(self, model: Any, sample: Sequence[list[int]], threads: int) -> None:
        """`sample` has some texts' tokens, which show how large activations are. Only the embedding tables are kept.

        Raises `Unsuitable` if the kernels cannot run its layers.
        """
        embeddings, (layers, last_norm) = model.embeddings, _describe(model, _mean_squares(model, sample))
        if not layers[0].is_supported:
            raise Unsuitable("the kernels lack its width or its activation")
        self._words: Floats = embeddings.word_embeddings.weight.detach().numpy()
        self._positions: Floats = embeddings.position_embeddings.weight.detach().numpy()
        if types := getattr(embeddings, "token_type_embeddings", None):  # every token is of the first type
            self._positions = self._positions + types.weight.detach().numpy()[0]
        self._padding: int | None = getattr(embeddings, "padding_idx", None)
        self._encoder = FusedEncoder(layers, threads, last_norm)

    def __call__(self, batch: Sequence[list[int]]) -> list[Floats]:
        """Each text's last hidden states. One call at a time."""
        ids, lengths = [np.array(tokens) for tokens in batch], list(map(len, batch))
        hidden = self._words[np.concatenate(ids)]
        hidden += self._positions[np.concatenate(list(map(self._position_ids, ids)))]
        self._encoder.run(self._encoder.begin(hidden, lengths), range(self._encoder.depth))
        return np.split(hidden, list(itertools.accumulate(lengths[:-1])))

    def _position_ids(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """RoBERTa counts on from its padding token's id, and skips that token where a text has it."""
        if self._padding is None:
            return np.arange(len(ids))
        is_counted = ids != self._padding
        return np.where(is_counted, np.cumsum(is_counted) + self._padding, self._padding)


def _blocks(model: Any) -> Iterator[tuple[Any, ...]]:
    """Each layer's query, key, value and output projections, a norm, the MLP's two projections, and another norm."""
    if hasattr(model, "transformer"):  # DistilBERT's names
        for layer in model.transformer.layer:
            own, mlp = layer.attention, layer.ffn
            attention = own.q_lin, own.k_lin, own.v_lin, own.out_lin, layer.sa_layer_norm
            yield *attention, mlp.lin1, mlp.lin2, layer.output_layer_norm
        return
    for layer in model.encoder.layer:
        own, output = layer.attention.self, layer.attention.output
        attention = own.query, own.key, own.value, output.dense, output.LayerNorm
        yield *attention, layer.intermediate.dense, layer.output.dense, layer.output.LayerNorm


def _mean_squares(model: Any, sample: Sequence[list[int]]) -> dict[Any, torch.Tensor]:
    """Of each element of each norm's result. A short text counts as much as a long one."""
    squares = {each: torch.zeros_like(each.weight) for each in model.modules() if isinstance(each, torch.nn.LayerNorm)}

    def measure(norm: Any, _inputs: Any, rows: torch.Tensor) -> None:
        squares[norm] += rows[0].square().mean(0) / len(sample)

    with ExitStack() as hooks:
        for norm in squares:
            hooks.enter_context(norm.register_forward_hook(measure))
        for tokens in sample:
            model(input_ids=torch.tensor([tokens]))
    return squares


def _describe(model: Any, squares: dict[Any, torch.Tensor]) -> tuple[list[EncoderLayer], Norm]:
    """The layers, each of which begins with the norm that ends the one before it; and the last norm."""
    config, layers = model.config, []
    norm = Norm.of(model.embeddings.LayerNorm, squares[model.embeddings.LayerNorm])
    head_size = config.hidden_size // config.num_attention_heads
    for *qkv, output, after_attention, up, down, after_mlp in _blocks(model):
        layer = EncoderLayer(
            before_attention=norm,
            qkv=tuple(map(Linear.of, qkv)),
            head_size=head_size,
            scale=head_size**-0.5,
            output=Linear.of(output),
            before_mlp=Norm.of(after_attention, squares[after_attention]),
            up=Linear.of(up),
            activation=getattr(config, "activation", None) or config.hidden_act,
            down=Linear.of(down),
        )
        layers.append(layer)
        norm = Norm.of(after_mlp, squares[after_mlp])
    return layers, norm
