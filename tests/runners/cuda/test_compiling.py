import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.device import require_triton

require_triton()

KERNELS = {"attend", "merge", "write_kv", "rope_and_write_kv", "add_and_norm", "gate", "find_floors", "best_of_blocks"}
SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10}  # for one block; sm_86 and sm_89 run sm_80's tiles, and have the least


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.long
def test_every_kernel_compiles_ahead_of_time_and_fits_its_shared_memory(tmp_path, capability):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.compile_kernels", str(capability)]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    built = [json.loads(line) for line in done.stdout.splitlines()]
    assert {name for name, _, _ in built} == KERNELS
    assert all(size > 0 and shared <= SHARED_MEMORY[capability] for _, size, shared in built), built
