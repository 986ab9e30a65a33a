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
    *("rope_and_write_latent", "sum_streams", "write_group_keys", "score_groups", "choose_groups"),
    *("count_keys", "choose_bin", "best_of_blocks"),
}
SHARED_MEMORY = {75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 90: 227 << 10, 120: 99 << 10}  # sm_89 is like sm_86
# Every card gets the largest tiles. The other launches differ only before Ampere and from Hopper on.
WITH_EVERY_KERNEL = (75, 86, 120)


@pytest.mark.long
@pytest.mark.timeout(1200)  # over a minute of compiling, on a core that other workers share
def test_every_kernel_compiles_ahead_of_time_and_fits_its_shared_memory(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    cards = [(capability, limit, capability in WITH_EVERY_KERNEL) for capability, limit in SHARED_MEMORY.items()]
    command = [sys.executable, "-m", "tests.support.compile_kernels", json.dumps(cards)]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    built = [json.loads(line) for line in done.stdout.splitlines()]
    for capability, limit, has_every_kernel in cards:
        own = [launch for card, *launch in built if card == capability]
        names = {name for name, _, _ in own}
        assert names == KERNELS if has_every_kernel else names >= {"attend", "matmul"}, capability
        assert not [(name, shared) for name, size, shared in own if not size or shared > limit], capability
