"""Attention on integer codes: its sums do not overflow, and int8 pages stay close and exact."""

import numpy as np
import pytest
import torch

from tests.runners.cpu.test_exactness import in_any_chunks, in_large_chunks, torch_logits
from tests.support.models import open_as_stored, open_unquantised, save_tiny_model
from warmchat.models.checkpoint import Checkpoint
from warmchat.runners.probe import relative_errors


def with_int8_kv(folder):
    return open_as_stored(Checkpoint(folder.name, folder), has_int8_kv=True)


@torch.no_grad()
def save_edited(folder, edit):
    """Returns transformers' logits, once `edit` has changed each layer's attention."""
    model = save_tiny_model(folder, "llama biased", head_dim=64)
    for layer in model.model.layers:
        edit(layer.self_attn)
    model.save_pretrained(folder)
    return torch_logits(model)


def test_the_largest_sums_fit(tmp_path):
    """Queries and keys point the same way, every key of a block weighs as much, and every value is the largest."""

    def align(attention):
        for projection, bias in ((attention.q_proj, 0.05), (attention.k_proj, 0.5), (attention.v_proj, 1)):
            projection.weight *= 0.01
            projection.bias.fill_(bias)

    expected = save_edited(tmp_path, align)
    assert relative_errors(in_large_chunks(open_unquantised(tmp_path)), expected).max() < 0.001


def test_one_large_element_of_a_key_leaves_the_others_their_precision(tmp_path):
    def add_outlier(attention):
        attention.k_proj.bias[31::64] = 100  # RoPE hardly turns this pair
        for element in (31, 63):
            attention.q_proj.weight[element::64] = attention.q_proj.bias[element::64] = 0

    expected = save_edited(tmp_path, add_outlier)
    assert np.median(relative_errors(in_large_chunks(open_unquantised(tmp_path)), expected)) < 0.001
    assert np.median(relative_errors(in_large_chunks(with_int8_kv(tmp_path)), expected)) < 0.06


@pytest.mark.parametrize("family", ["qwen3 with heads of 48", "gemma4_text", "glm4_moe_lite", "qwen4_moe_text"])
def test_int8_pages_are_smaller_close_to_transformers_and_the_same_in_any_chunks(tmp_path, family):
    expected = torch_logits(save_tiny_model(tmp_path, family))
    narrow = with_int8_kv(tmp_path)
    assert np.median(relative_errors(in_any_chunks(narrow), expected)) < 0.03
    assert narrow.token_bytes < 0.6 * open_unquantised(tmp_path).token_bytes
