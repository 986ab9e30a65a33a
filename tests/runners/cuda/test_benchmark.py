import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.device import require_triton

require_triton()

from tests.measure import gpu

ROOT = Path(__file__).parents[3]
SERVER_ONLY = ["gguf", "jsonschema", "llguidance", "pydantic", "redis", "starlette", "uvicorn", "websockets"]


@pytest.mark.parametrize(("part", "count"), [("bfloat16", 8), ("4-bit", 4), ("transformers", 3)])
def test_the_gpu_benchmark_runs_every_measure_on_a_tiny_model(part, count):
    results = gpu.measure(gpu.PARTS[part](gpu.TINY))
    assert len(results) >= count and all(results.values()), results


def test_a_measure_that_fails_does_not_hide_the_others(capsys):
    class Broken:
        def measures(self):
            return [("first", lambda: 1 / 0), ("second", lambda: 2.0)]

    assert gpu.measure(Broken()) == {"first": None, "second": 2.0}
    assert "ZeroDivisionError" in capsys.readouterr().out


def test_the_gpu_tests_need_none_of_the_servers_own_packages():
    code = f"import sys, pytest; sys.modules.update(dict.fromkeys({SERVER_ONLY})); sys.exit(pytest.main(sys.argv[1:]))"
    folder = "tests/runners/cuda"
    command = [sys.executable, "-c", code, "--collect-only", "-q", "--confcutdir", folder, folder]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run([*command, "-p", "xdist.plugin"], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
