"""Looks tokens up in a table, which stays quantised if it is stored so."""

import torch
from torch import Tensor

from warmchat.runners.cuda.matrix import Matrix
from warmchat.runners.cuda.ops.matmul import expand


def look_up(table: Matrix, tokens: Tensor, dtype: torch.dtype) -> Tensor:
    if table.factors is None:
        return table.weights.index_select(0, tokens)
    rows = expand(table, dtype, tokens)
    return rows if table.input_order is None else torch.empty_like(rows).index_copy_(1, table.input_order, rows)
