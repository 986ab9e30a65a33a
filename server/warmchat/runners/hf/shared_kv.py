"""Copies a sequence's state without copying its keys and values."""

import copy
from collections.abc import Iterable
from typing import Any, TypeVar

from transformers.cache_utils import DynamicLayer

State = TypeVar("State")


def copy_sharing_kv(state: State, layers: Iterable[Any]) -> State:
    """A deep copy of `state`, which holds the transformers cache `layers`.

    A plain layer replaces its tensors as it grows and never writes into them, so both copies can keep the same ones.
    """
    tensors = [tensor for layer in layers if type(layer) is DynamicLayer for tensor in (layer.keys, layer.values)]
    return copy.deepcopy(state, {id(tensor): tensor for tensor in tensors})
