"""transformers' own float32 forward pass, against which the fast runners are checked."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from warmchat.models.reference.text_only import causal_lm_class

ReadTensor = Callable[[str], torch.Tensor]
ReadRows = Callable[[str, slice], torch.Tensor]

TABLE_ROWS = 4096  # of an embedding table, read at a time
HEAD_PARTS = 16


def model_without_weights(config: Any, device: torch.device | None = None) -> Any:
    """Its parameters are on the meta device. Buffers that follow from the config, such as RoPE's, are real."""
    with torch.device("meta"):
        model = causal_lm_class(config).from_config(
            copy.deepcopy(config), dtype=torch.float32, attn_implementation="eager"
        )
    for module in model.modules():
        if buffers := dict(module.named_buffers(recurse=False)):
            for name, buffer in buffers.items():
                setattr(module, name, torch.empty_like(buffer, device="cpu"))
            model._init_weights(module)
            for name in buffers:
                setattr(module, name, getattr(module, name).to(device))
    return model.eval()


def streamed_model(
    config: Any,
    read_tensor: ReadTensor,
    read_rows: ReadRows | None = None,
    device: torch.device | None = None,
    read_head_rows: ReadRows | None = None,
) -> Any:
    """Only one module's weights are in memory at a time. `read_tensor` must put them on `device`.

    With `read_head_rows` the output head is read in parts, as a large vocabulary's takes gigabytes in float32.
    """
    model = model_without_weights(config, device)
    stored = set(model.state_dict())
    for name, buffer in model.named_buffers():
        if name in stored:
            buffer.copy_(read_tensor(name))
    for prefix, module in model.named_modules():
        if read_rows and isinstance(module, torch.nn.Embedding):
            _load_rows_for_each_call(module, f"{prefix}.weight", read_rows)
            continue
        if read_head_rows and module is model.get_output_embeddings() and module.bias is None:
            module.forward = partial(_project_in_parts, f"{prefix}.weight", module.out_features, read_head_rows)
            continue
        # A mixer reads its convolution's weights without calling it.
        user = model.get_submodule(prefix.rpartition(".")[0]) if isinstance(module, torch.nn.Conv1d) else module
        _load_weights_for_each_call(user, module, prefix, read_tensor)
    return model


def reference_logits(
    config: Any,
    read_tensor: ReadTensor,
    tokens: Sequence[int],
    positions: Sequence[int],
    read_rows: ReadRows | None = None,
    device: torch.device | None = None,
    read_head_rows: ReadRows | None = None,
) -> NDArray[np.float32]:
    """A row for each token."""
    model = streamed_model(config, read_tensor, read_rows, device, read_head_rows)
    inputs, places = torch.tensor([[tokens], [positions]], device=device)
    with torch.no_grad():
        # Without a mask, transformers would take a gap in the positions for the start of another sequence.
        output = model(inputs, attention_mask=torch.ones_like(inputs), position_ids=places, use_cache=False)
    logits: NDArray[np.float32] = output.logits[0].cpu().numpy()
    return logits


def _project_in_parts(name: str, outputs: int, read_rows: ReadRows, hidden: torch.Tensor) -> torch.Tensor:
    size = math.ceil(outputs / HEAD_PARTS)
    parts = (slice(first, min(first + size, outputs)) for first in range(0, outputs, size))
    return torch.cat([hidden @ read_rows(name, part).T for part in parts], dim=-1)


def _load_rows_for_each_call(table: torch.nn.Embedding, name: str, read_rows: ReadRows) -> None:
    """The table is cut down to the rows that a call looks up."""
    empty = table.weight
    table.padding_idx = None

    def load(_: object, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        tokens, places = inputs[0].unique(return_inverse=True)
        tokens, rows = tokens.cpu(), []
        for first in (tokens - tokens % TABLE_ROWS).unique().tolist():
            wanted = tokens[(tokens >= first) & (tokens < first + TABLE_ROWS)]
            lowest, highest = int(wanted[0]), int(wanted[-1])  # no more: n-grams' rows lie far apart in a huge table
            rows.append(read_rows(name, slice(lowest, highest + 1))[wanted - lowest])
        table.weight = torch.nn.Parameter(torch.cat(rows).to(places.device), requires_grad=False)
        return torch.as_tensor(places)

    table.register_forward_pre_hook(load)
    table.register_forward_hook(lambda *_: setattr(table, "weight", empty))


def _load_weights_for_each_call(
    user: torch.nn.Module, module: torch.nn.Module, prefix: str, read_tensor: ReadTensor
) -> None:
    empty = dict(module.named_parameters(recurse=False))

    def load(*_: object) -> None:
        for name in empty:
            setattr(module, name, torch.nn.Parameter(read_tensor(f"{prefix}.{name}"), requires_grad=False))

    def unload(*_: object) -> None:
        for name, parameter in empty.items():
            setattr(module, name, parameter)

    user.register_forward_pre_hook(load)
    user.register_forward_hook(unload)
