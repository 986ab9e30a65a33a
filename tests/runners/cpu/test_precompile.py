"""The step is compiled in another process while a first start packs weights."""

import subprocess

import pytest

from tests.support.models import open_runner, save_tiny_model
from warmchat.runners.cpu import loading, precompile


@pytest.fixture
def processes(monkeypatch):
    started, start = [], subprocess.Popen
    monkeypatch.setattr(loading, "is_step_compiled", lambda: False)
    monkeypatch.setattr(
        subprocess, "Popen", lambda *given, **more: started.append(start(*given, **more)) or started[-1]
    )
    return started


def test_the_process_compiles_the_step_and_a_later_start_finds_it(tmp_path, processes, monkeypatch):
    save_tiny_model(tmp_path, "llama")
    assert open_runner(tmp_path, "int8").name == "fused"
    assert [each.returncode for each in processes] == [0] and precompile.is_step_compiled()
    monkeypatch.setattr(precompile, "SOURCE_DIGEST", "of other kernels")
    assert not precompile.is_step_compiled()


def test_a_load_that_is_interrupted_ends_the_process(tmp_path, processes, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    save_tiny_model(tmp_path, "llama")
    monkeypatch.setattr(loading, "_pack", interrupt)
    with pytest.raises(KeyboardInterrupt):
        open_runner(tmp_path, "int8")
    assert [each.wait() for each in processes] == [-9]
