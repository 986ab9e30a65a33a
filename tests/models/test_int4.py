"""`--precision int4`, and when `auto` takes it."""

import numpy as np
import pytest
import torch

from tests.support.loading import find, load, set_free_memory
from tests.support.models import logits_of, open_runner, save_tiny_model, tiny_config
from warmchat.models.quantise.error_feedback import round_with_feedback
from warmchat.models.quantise.int4 import int4_bytes
from warmchat.models.quantise.int4_formats import FORMATS
from warmchat.models.spec.families import model_spec
from warmchat.runners.choice import best_choice
from warmchat.runners.cpu.packing import PADDING
from warmchat.runners.probe import relative_errors
from warmchat.runners.selection import select_runner
from warmchat.serving.load.weight_memory import weight_bytes

TOKENS = list(range(10, 60))


@pytest.mark.parametrize("family", ["llama", "phi3", "gemma2", "granitemoehybrid"])
def test_a_family_runs_close_to_its_floats_in_the_bytes_that_were_foreseen(tmp_path, family):
    with torch.no_grad():
        expected = save_tiny_model(tmp_path, family)(torch.tensor([TOKENS])).logits[0].numpy()
    runner = open_runner(tmp_path, "int4")
    assert (runner.name, runner.precision) == ("fused", "int4")
    assert relative_errors(logits_of(runner, TOKENS), expected).mean() < 0.3
    (packed,) = tmp_path.glob("cache/packed/*-int4-*/weights.bin")
    assert packed.stat().st_size - PADDING == pytest.approx(int4_bytes(model_spec(tiny_config(family))), rel=0.01)


def test_only_the_first_start_quantises_and_it_reports_progress(tmp_path):
    def stages():
        seen = {}
        choice, options = best_choice(find(tmp_path), "cpu", "int4"), {"threads": 1, "cache_dir": tmp_path / "cache"}
        select_runner(choice, progress=lambda stage, *counts: seen.update({stage: counts}), **options).close()
        return seen

    save_tiny_model(tmp_path, "llama")
    first, second = stages(), stages()
    assert first["Calibrating"] == (2, 2)
    assert first["Packing weights"][0] == first["Packing weights"][1] > 0
    assert not {"Calibrating", "Packing weights"} & set(second)


def test_calibration_protects_an_input_that_is_much_larger_than_the_others():
    torch.manual_seed(0)
    weights, inputs = torch.randn(64, 128), torch.randn(1000, 128)
    inputs[:, 5] *= 50

    def output_error(hessian):
        return (inputs @ (round_with_feedback(weights, hessian[None], FORMATS[0]).dequantise() - weights).T).std()

    assert output_error(inputs.T @ inputs / len(inputs)) < 0.5 * output_error(torch.eye(128))


def test_a_matrix_of_zeros_stays_zero():
    assert not np.any(round_with_feedback(torch.zeros(4, 64), torch.zeros(1, 64, 64), FORMATS[0]).dequantise().numpy())


@pytest.mark.parametrize(("room", "precision"), [(2, "int8"), (1.2, "int4")])
def test_auto_takes_int4_only_where_int8_would_crowd_memory_and_says_so(tmp_path, monkeypatch, caplog, room, precision):
    save_tiny_model(tmp_path, "llama", num_hidden_layers=6)
    set_free_memory(monkeypatch, room * weight_bytes(find(tmp_path), "int8"))
    assert load(tmp_path, tmp_path / "cache", precision="auto").runner.precision == precision
    assert ("at int4, as int8 would leave too little memory free" in caplog.text) == (precision == "int4")
