"""What the CPU offers, and the tile sizes that follow from it."""

import platform
import sys

from llvmlite import binding
from numba import config


def _features() -> frozenset[str]:
    listed = config.CPU_FEATURES if config.CPU_FEATURES is not None else binding.get_host_cpu_features().flatten()
    return frozenset(name[1:] for name in listed.split(",") if name.startswith("+"))


FEATURES = _features()
X86 = platform.machine().lower() in ("x86_64", "amd64")
AVX512 = "avx512bw" in FEATURES

LANES = 16 if AVX512 else 8  # float32 values in a vector
PANEL = 2 * LANES  # outputs of one register tile
GROUP = 64  # inputs that share one weight scale
GROUP_BYTES = PANEL * (GROUP + 2)  # one group of one panel: int8 weights, then float16 scales

# As many rows as leave the accumulators in registers: AVX-512 has 32 and AVX2 has 16.
MATMUL_ROWS = 8 if AVX512 else 4
ATTENTION_ROWS = 12 if AVX512 else 6

PAGE = 32  # tokens in a KV page
BLOCK = 256  # tokens whose softmax is taken together


def unsupported_reason() -> str | None:
    """Why the fused step cannot run on this machine, if it cannot."""
    if sys.platform == "win32":
        return "the fused kernels need Linux or macOS"
    if X86 and not {"avx2", "fma", "f16c"} <= FEATURES:
        return "the fused kernels need a CPU with AVX2, FMA and F16C"
    return None
