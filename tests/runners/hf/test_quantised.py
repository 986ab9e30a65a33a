"""A family without a spec keeps its weights quantised, on transformers' own layers."""

import math
import weakref
from contextlib import closing
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from tests.support.gguf_files import quantised_rows, save_tiny_gguf, tokenizer_metadata, write_gguf
from tests.support.loading import find
from tests.support.lora import Adapter
from tests.support.models import logits_of, open_runner, save_tiny_model
from tests.support.prequantised import quantise_checkpoint
from tests.support.tokenizers import byte_level
from warmchat.errors import Unsuitable
from warmchat.models.quantise.int8 import quantise_int8
from warmchat.runners import selection
from warmchat.runners.cpu.kernels.thread_pool import ThreadPool
from warmchat.runners.hf.quantised import matmul, matrices
from warmchat.runners.hf.torch_model import uncached_logits
from warmchat.runners.probe import relative_errors

TOKENS = list(range(10, 50))


def error_of(runner, model):
    logits = logits_of(runner, TOKENS) if runner.name == "packed" else uncached_logits(runner._model, TOKENS)
    return np.median(relative_errors(logits, uncached_logits(model, TOKENS)))


@pytest.fixture
def quantised_again(monkeypatch):
    """The shapes of the matrices that were rounded to int8."""
    shapes = []
    monkeypatch.setattr(matrices, "quantise_int8", lambda rows: shapes.append(tuple(rows.shape)) or quantise_int8(rows))
    return shapes


@pytest.mark.parametrize(
    ("architecture", "changes", "kind"),
    [
        ("gpt2", {}, "packed"),  # its matrices are transposed, and its head is tied
        ("mixtral", {}, "packed"),  # transformers renames its experts, and stacks them
        ("gpt_oss", {"intermediate_size": 72}, "packed"),  # transposed experts with biases, of an odd width
        ("bloom", {}, "stock"),
        ("falcon_h1", {}, "stock"),  # it has buffers that another module fills
    ],
)
def test_floats_run_at_int8_by_default(tmp_path, architecture, changes, kind):
    model, runner = save_tiny_model(tmp_path, architecture, **changes), open_runner(tmp_path)
    assert (runner.name, runner.precision) == (kind, "int8")
    assert error_of(runner, model) < 0.05


@pytest.mark.parametrize("architecture", ["gpt2", "mixtral"])
def test_int4_is_near_the_float_model(tmp_path, architecture):
    model, runner = save_tiny_model(tmp_path, architecture), open_runner(tmp_path, "int4")
    assert (runner.name, runner.precision) == ("packed", "int4")
    assert 0.05 < error_of(runner, model) < 0.4


@pytest.mark.parametrize(
    ("architecture", "layers", "changes"),
    [("gpt2", "transformer.h", {"method": "awq", "sym": False}), ("starcoder2", "model.layers", {"desc_act": True})],
)
def test_a_quantised_checkpoint_keeps_its_own_codes(tmp_path, quantised_again, architecture, layers, changes):
    model = save_tiny_model(tmp_path, architecture)
    quantise_checkpoint(tmp_path, model.get_submodule(layers), layers, **changes)
    runner = open_runner(tmp_path)
    assert (runner.name, runner.precision[-4:], quantised_again) == ("packed", "int4", [(340, 128)])  # the head
    assert error_of(runner, model) < 0.05


def test_a_gguf_keeps_its_own_blocks(tmp_path, quantised_again):
    path, metadata = tmp_path / "files/tiny.gguf", {"attention.layer_norm_epsilon": 1e-5, "vocab_size": 340}
    model = save_tiny_gguf(path, "starcoder2", "starcoder2", kinds=["Q8_0", "Q4_0", "Q5_1"], metadata=metadata)
    runner = open_runner(path)
    assert runner.name == "packed" and runner.precision.startswith("Q") and not quantised_again
    assert error_of(runner, model) < 0.05


@pytest.mark.parametrize(
    ("architecture", "parameter", "shapes"),
    [
        ("gpt2", "transformer.h.0.mlp.c_fc.weight", {"ffn_up": (192, 128)}),  # transposed
        ("bloom", "transformer.h.0.self_attention.query_key_value.weight", {"attn_qkv": (384, 128)}),  # by head
        (
            "qwen2moe",
            "model.layers.0.mlp.experts.gate_up_proj",
            {f"ffn_{x}_exps": (4, 64, 128) for x in ("up", "gate")},
        ),
    ],
)
def test_a_ggufs_blocks_are_moved_as_transformers_moves_its_floats(tmp_path, architecture, parameter, shapes):
    experts = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 64}
    metadata = {"block_count": 1, "embedding_length": 128, "attention.head_count": 4, "feed_forward_length": 192}
    metadata |= tokenizer_metadata(byte_level()) | (experts if "moe" in architecture else {})
    tensors = {
        f"blk.0.{name}.weight": (
            quantised_rows("Q4_0", (math.prod(shape[:-1]), 128), seed).reshape(*shape[:-1], -1),
            "Q4_0",
        )
        for seed, (name, shape) in enumerate(shapes.items())
    }
    checkpoint = find(write_gguf(tmp_path / "tiny.gguf", architecture, metadata, tensors))
    floats = checkpoint.tensor(parameter)
    expected = floats.T if architecture == "gpt2" else floats.flatten(0, -2)
    assert torch.equal(checkpoint.stored(parameter).dequantise(), expected)


def test_an_adapter_is_merged_where_the_stored_names_lack_the_models_prefix(tmp_path):
    model = save_tiny_model(tmp_path, "gpt2")
    model.transformer.save_pretrained(tmp_path)
    adapter = Adapter(model).add_lora(("c_attn", "wte"))
    runner = open_runner(adapter.save(tmp_path))
    assert runner.precision == "int8" and error_of(runner, adapter.model) < 0.05


def test_after_the_fused_runner_fails_an_ngram_table_still_stays_in_its_files(tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path, "qwen4_moe_text")
    monkeypatch.setattr(selection, "load_fused_runner", Mock(side_effect=Unsuitable("it is broken")))
    names, as_read = [], matrices.Matrices.as_read
    monkeypatch.setattr(matrices.Matrices, "as_read", lambda self, name: names.append(name) or as_read(self, name))
    runner = open_runner(tmp_path)
    assert (runner.name, runner.precision) == ("stock", "int8") and error_of(runner, model) < 0.05
    assert names and not [name for name in names if name.endswith("ngram_embedding.weight")]


def test_an_outlier_in_the_last_hidden_state_does_not_swamp_the_rest(tmp_path):
    model = save_tiny_model(tmp_path, "starcoder2", tie_word_embeddings=False)
    with torch.no_grad():
        model.model.norm.bias[5], model.lm_head.weight[:, 5] = 400, 0
    model.save_pretrained(tmp_path)
    quantise_checkpoint(tmp_path, model, "", group_size=128)
    runner = open_runner(tmp_path)
    assert runner.precision == "gptq-int4" and error_of(runner, model) < 0.05


def test_only_a_few_matrices_are_ever_held_as_floats(tmp_path, monkeypatch):
    save_tiny_model(tmp_path, "mixtral", num_hidden_layers=4)
    floats, held, most = matrices.Matrices.floats, weakref.WeakValueDictionary(), []

    def counted(self, name):
        tensor = floats(self, name)
        if name in self.names:
            held[name] = tensor
            most.append(len(held))
        return tensor

    monkeypatch.setattr(matrices.Matrices, "floats", counted)
    logits_of(open_runner(tmp_path), TOKENS)
    assert len(most) == 4 * 6 + 1 and max(most) <= 3 and not held


def test_a_wrong_product_fails_the_check_and_gives_way_to_floats(tmp_path, monkeypatch, caplog):
    save_tiny_model(tmp_path, "gpt2")
    multiply = matmul.Matmul.__call__
    monkeypatch.setattr(matmul.Matmul, "__call__", lambda *arguments: multiply(*arguments).flip(-1))
    assert open_runner(tmp_path).precision == "float32"
    assert "as the CPU kernels cannot be used: its logits differ" in caplog.text


def test_each_row_meets_its_own_expert_on_any_number_of_threads():
    torch.manual_seed(0)
    matrix, inputs, groups = quantise_int8(torch.randn(3 * 50, 128)), torch.randn(143, 128), [(0, 3), (2, 140)]
    weights = matrix.dequantise().unflatten(0, (3, 50))
    expected = torch.cat([inputs[:3] @ weights[0].T, inputs[3:] @ weights[2].T])
    results = []
    for size in (1, 3):
        with closing(ThreadPool(size)) as threads:
            results.append(matmul.Matmul(matrix, 3, threads)(inputs, groups))
    assert torch.equal(*results) and relative_errors(results[0].numpy(), expected.numpy()).max() < 0.02
