"""The forward pass of a layer's experts, for the modules that follow transformers' experts interface."""

from typing import Any

import torch
from torch import Tensor

from warmchat.models.weights.experts import DOWN, GATE_UP, UP


def run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The inputs are [token, hidden], and each token's chosen experts and their weights, as [token, rank]."""
    experts, order = top_k_index.flatten().sort(stable=True)
    tokens = order // top_k_index.shape[1]
    used, counts = experts.unique_consecutive(return_counts=True)
    groups = list(zip(used.tolist(), counts.tolist(), strict=True))

    def project(name: str, inputs: Tensor) -> Tensor:
        outputs: Tensor = getattr(module, name).product(inputs, groups)
        return outputs.add_(getattr(module, f"{name}_bias")[experts]) if module.has_bias else outputs

    projected = project(GATE_UP if module.has_gate else UP, hidden_states[tokens])
    results = project(DOWN, module._apply_gate(projected) if module.has_gate else module.act_fn(projected))
    if module.has_post_expert_norm:
        results = module._apply_post_expert_norm(results, experts)
    return torch.zeros_like(hidden_states).index_add_(0, tokens, results * top_k_weights.flatten()[order, None])
