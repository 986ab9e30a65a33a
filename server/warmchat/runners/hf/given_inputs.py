"""Gives a transformers text model what an image or a soft prompt puts in a batch, as its whole image model would."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmchat.models.spec.model import ModelSpec
from warmchat.runners.batch import FlatBatch
from warmchat.runners.interface import ImageInput


def passed_inputs(spec: ModelSpec | None) -> list[ImageInput]:
    """Those that this module can pass to the model. Spans are left to the attention function."""
    return ["axes", "deepstack"] if spec else []


def model_input(model: Any, tokens: Tensor, overrides: Mapping[int, NDArray[np.float32]]) -> dict[str, Any]:
    """`tokens` as the model takes them. `overrides` are embeddings, by index, in place of those tokens' own."""
    if not overrides:
        return {"input_ids": tokens}
    embeddings = model.get_input_embeddings()(tokens)
    first_rows = np.stack([np.atleast_2d(rows)[0] for rows in overrides.values()])
    embeddings[0, list(overrides)] = torch.from_numpy(first_rows).to(embeddings)
    inputs: dict[str, Any] = {"inputs_embeds": embeddings}
    if deep := sorted(index for index, rows in overrides.items() if rows.ndim > 1):
        inputs["visual_pos_masks"] = torch.zeros_like(tokens, dtype=torch.bool)
        inputs["visual_pos_masks"][0, deep] = True
        by_layer = np.stack([overrides[index][1:] for index in deep], axis=1)
        inputs["deepstack_visual_embeds"] = list(torch.from_numpy(by_layer).to(embeddings))
    # These models also look tokens up in a second table. Given only embeddings, they would search the first for them.
    if getattr(model.config, "ple_layer_ids", None):
        inputs["ple_input_ids"] = tokens
    if getattr(model.config, "hidden_size_per_layer_input", None):
        padded = tokens.clone()
        padded[0, list(overrides)] = model.config.pad_token_id or 0
        inputs["per_layer_inputs"] = model.base_model.get_per_layer_inputs(padded)
    return inputs


def position_ids(batch: FlatBatch) -> Tensor:
    """`[1, token]`, or `[axis, 1, token]` if some tokens have several axes."""
    positions = torch.tensor([batch.rope_positions])
    if not batch.axis_positions:
        return positions
    positions = positions.repeat(3, 1, 1)
    positions[:, 0, list(batch.axis_positions)] = torch.tensor(list(batch.axis_positions.values())).T
    return positions
