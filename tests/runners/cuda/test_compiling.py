import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.device import require_triton

require_triton()

KERNELS = {
    *("attend", "merge", "write_kv", "rope_and_write_kv", "add_and_norm", "matvec", "matmul", "expand", "finish"),
    *("route", "group_by_expert", "sum_experts", "convolve", "scan", "gated_norm"),
    *("count_keys", "choose_bin", "best_of_blocks"),
}
SHARED_MEMORY_KB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}  # for one block


@pytest.mark.parametrize("capability", SHARED_MEMORY_KB)
@pytest.mark.long
def test_every_kernel_compiles_ahead_of_time_and_fits_its_shared_memory(tmp_path, capability):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    limit = SHARED_MEMORY_KB[capability] << 10
    command = [sys.executable, "-m", "tests.support.compile_kernels", str(capability), str(limit)]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    built = [json.loads(line) for line in done.stdout.splitlines()]
    assert {name for name, _, _ in built} == KERNELS
    assert not [(name, shared) for name, size, shared in built if not size or shared > limit]
