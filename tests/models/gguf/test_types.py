"""Each ggml tensor type, against the `gguf` package's own dequantiser."""

import gguf
import numpy as np
import pytest
import torch

from tests.support.gguf_files import FLOAT_TYPES, quantised_rows, save_tiny_gguf
from tests.support.loading import assert_same_scores, find
from tests.support.models import logits_of, open_runner
from warmchat.models.weights.gguf import weights
from warmchat.models.weights.gguf.blocks import unpack
from warmchat.runners.cpu.panels import pack_matrix
from warmchat.runners.probe import relative_errors

NATIVE = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]
NARROW = ["Q2_K", "Q3_K", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ2_XXS", "IQ1_S", "IQ1_M", "TQ1_0", "TQ2_0"]
GROWTH = {"IQ1_S": 1.08, "IQ1_M": 1.04, "IQ2_XXS": 1.06, "IQ2_XS": 1.05, "IQ3_XXS": 1.04, "TQ1_0": 1.22}
WIDENED = ["NVFP4"]
TOKENS = list(range(10, 60))


def mean_error(runner, model):
    with torch.no_grad():
        return relative_errors(logits_of(runner, TOKENS), model(torch.tensor([TOKENS])).logits[0].numpy()).mean()


@pytest.mark.parametrize("name", [*NATIVE, *NARROW])
def test_a_native_type_keeps_its_values_at_about_its_size(name):
    kind, rows = gguf.GGMLQuantizationType[name], quantised_rows(name, (320, 512), seed=0)
    matrix = unpack(rows, kind)
    np.testing.assert_array_equal(matrix.dequantise(), gguf.dequantize(rows, kind))
    packed = pack_matrix(matrix, panel=16).size
    assert packed == matrix.codes.size * matrix.format.bits_per_weight / 8
    assert packed == pytest.approx(GROWTH.get(name, 1) * rows.size, rel=0.02)


def test_mxfp4_keeps_its_values():
    kind, rows = gguf.GGMLQuantizationType.MXFP4, quantised_rows("MXFP4", (300, 512), seed=0)
    np.testing.assert_array_equal(unpack(rows, kind).dequantise(), gguf.dequantize(rows, kind))


@pytest.mark.parametrize(
    "kinds", [("Q4_K", "Q6_K", "Q5_K"), NATIVE, NARROW[:5], FLOAT_TYPES], ids=["K-quants", "all", "narrow", "floats"]
)
def test_mixed_types_run_on_the_fused_runner_at_the_files_size(tmp_path, kinds):
    model = save_tiny_gguf(path := tmp_path / "files/tiny.gguf", kinds=kinds)
    runner = open_runner(path)
    assert runner.name == "fused"
    assert mean_error(runner, model) < 0.05
    assert max(each.stat().st_size for each in tmp_path.rglob("weights.bin")) < path.stat().st_size


def test_other_types_are_widened_with_a_notice(tmp_path, caplog):
    model = save_tiny_gguf(path := tmp_path / "files/tiny.gguf", kinds=WIDENED)
    runner = open_runner(path)
    assert runner.name == "fused"
    assert mean_error(runner, model) < 0.05
    assert "no NVFP4, so those tensors of" in caplog.text


def test_a_float_precision_runs_the_dequantised_weights(tmp_path):
    model = save_tiny_gguf(path := tmp_path / "files/tiny.gguf", kinds=[*NATIVE, *NARROW, *WIDENED])
    assert_same_scores(open_runner(path, "float32"), model)


def test_a_quantised_file_is_not_quantised_again(tmp_path, caplog):
    declared = {"general.file_type": int(gguf.LlamaFileType.MOSTLY_Q4_K_M)}
    save_tiny_gguf(path := tmp_path / "files/tiny.gguf", kinds=["Q6_K"], metadata=declared)
    assert open_runner(path, "int4").precision == find(path).quantisation == "Q4_K_M"
    assert "already quantised, so it runs as Q4_K_M and not as int4" in caplog.text


def test_a_float_file_can_be_quantised(tmp_path):
    model = save_tiny_gguf(path := tmp_path / "files/tiny.gguf", kinds=["BF16"])
    as_stored, quantised = open_runner(path), open_runner(path, "int8")
    assert (as_stored.precision, quantised.precision) == ("BF16", "int8")
    assert mean_error(as_stored, model) < 0.005 < mean_error(quantised, model) < 0.05


@pytest.mark.parametrize("is_reader_wrong", [False, True])
def test_the_floats_that_transformers_is_checked_with_are_the_gguf_packages(monkeypatch, is_reader_wrong):
    kind, rows = gguf.GGMLQuantizationType.Q4_K, quantised_rows("Q4_K", (300, 512), seed=0).reshape(2, 150, -1)
    if is_reader_wrong:
        monkeypatch.setattr(weights, "unpack", lambda *given: unpack(*given).rows(np.arange(len(given[0]))[::-1]))
    np.testing.assert_array_equal(weights.as_floats(rows, kind), gguf.dequantize(rows, kind))
