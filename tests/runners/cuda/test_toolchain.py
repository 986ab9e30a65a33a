"""A machine that lacks what Triton builds its launcher with. Triton's own build is the oracle."""

import re
import subprocess
import sysconfig

import pytest
import torch

from tests.support.device import DEVICE, require_triton

require_triton()

from triton.runtime import build

from tests.support.cuda_runners import check, save_small_model
from tests.support.engines import Driver
from warmchat.models.checkpoint import Checkpoint
from warmchat.runners import selection
from warmchat.runners.choice import best_choice
from warmchat.runners.cuda.toolchain import triton_obstacle
from warmchat.runners.forecast import forecast
from warmchat.runners.hf import loading
from warmchat.runners.hf.packed import PackedRunner

LACKS = {
    "no compiler": "no gcc or clang: .*apt install gcc",
    "a wrong CC": "CC='nothing'",
    "no headers": "Python.h.*-dev",
}


@pytest.fixture(params=LACKS)
def lack(request, tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    if request.param == "no compiler":
        monkeypatch.setenv("PATH", str(tmp_path))
    elif request.param == "a wrong CC":
        monkeypatch.setenv("CC", "nothing")
    else:
        paths = sysconfig.get_paths() | {"include": str(tmp_path)}
        monkeypatch.setattr(sysconfig, "get_paths", lambda *_, **__: paths)
    return LACKS[request.param]


def triton_can_build(folder):
    (source := folder / "empty.c").write_text("#include <Python.h>\n")
    if hasattr(build, "_find_compiler"):
        build._find_compiler.cache_clear()
    try:
        build._build("empty", str(source), str(folder), [], [], [], [])
    except (RuntimeError, OSError, subprocess.CalledProcessError):
        return False
    return True


def test_nothing_is_missed_where_triton_can_build(tmp_path):
    assert triton_can_build(tmp_path) == (triton_obstacle() is None)


def test_what_is_missing_is_said_once_and_the_packed_runner_runs_on_plain_torch(lack, tmp_path, monkeypatch, caplog):
    assert not triton_can_build(tmp_path)
    model = save_small_model(tmp_path, "llama")
    if DEVICE == "cpu":  # the runner is chosen for CUDA, and only its tensors are elsewhere
        load = loading.load_causal_lm
        monkeypatch.setattr(loading, "load_causal_lm", lambda checkpoint, _, dtype: load(checkpoint, "cpu", dtype))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
        monkeypatch.setattr(loading, "PackedRunner", lambda model, _, dtype: PackedRunner(model, "cpu", dtype))
    choice = best_choice(Checkpoint("tiny", tmp_path), "cuda", "float32")
    runner = selection.select_runner(choice, threads=1, cache_dir=tmp_path, progress=lambda *_: None)
    warning, *others = [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]
    assert not others
    assert re.search(lack, warning) and re.search(lack, forecast(choice).reasons[0]) and runner.name == "packed"
    check(model, [5, 6], Driver(runner).run([5, 6], 2, logprobs=5))


def test_torchs_own_triton_operators_are_switched_off_too(monkeypatch):
    operators = pytest.importorskip("torch.backends.python_native").triton
    monkeypatch.setenv("CC", "nothing")
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert operators.enabled
    try:
        selection.resolve_device("cuda")
        assert not operators.enabled
    finally:
        operators.enable()
