"""A step's placeholders: the tokens whose embeddings are given, such as an image's."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmchat.runners.cuda.steps import Overrides


class Placed(NamedTuple):
    indices: Tensor  # of tokens in the batch
    rows: Tensor


def upload_placeholders(overrides: Overrides, device: torch.device, dtype: torch.dtype) -> list[Placed]:
    """First the embeddings, and then what is added to each of the first layers' outputs. Empty if there are none."""
    tables = {index: np.atleast_2d(rows) for index, rows in overrides.items()}
    levels = []
    for level in range(max(map(len, tables.values()), default=0)):
        rows = {index: table[level] for index, table in tables.items() if level < len(table)}
        stacked = torch.from_numpy(np.stack(list(rows.values())))
        levels.append(Placed(torch.tensor(list(rows), device=device), stacked.to(device, dtype)))
    return levels
