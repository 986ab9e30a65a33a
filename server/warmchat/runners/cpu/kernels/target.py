"""What the CPU offers, and the tile sizes that follow from it."""

import platform
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llvmlite import binding
from numba import config

from warmchat.runners.cpu.kernels.tiles.instruction_sets import InstructionSet, best_instruction_set


@dataclass(frozen=True, slots=True)
class Cpu:
    """As LLVM describes one."""

    triple: str
    name: str
    features: str  # such as "+avx2,-avx512f"

    @property
    def instructions(self) -> InstructionSet:
        return best_instruction_set(frozenset(each[1:] for each in self.features.split(",") if each.startswith("+")))


def _has_arm_dot_product() -> bool:
    """Ask the system, as LLVM does not report this feature. Every Mac with an Arm CPU has it."""
    host = platform.system(), platform.machine()
    if host == ("Linux", "aarch64"):
        with suppress(OSError):
            return "asimddp" in Path("/proc/cpuinfo").read_text().split()
    return host == ("Darwin", "arm64")


def _host() -> Cpu:
    """NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override what is found, for all the kernels."""
    features = binding.get_host_cpu_features().flatten()
    if _has_arm_dot_product():
        features = ",".join(filter(None, (features, "+neon,+dotprod")))
    return Cpu(
        binding.get_process_triple(),
        binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME,
        features if config.CPU_FEATURES is None else config.CPU_FEATURES,
    )


HOST = _host()
X86 = platform.machine().lower() in ("x86_64", "amd64")

LANES = HOST.instructions.lanes  # float32 values in a vector
PANEL = HOST.instructions.panel  # outputs of one register tile
MATMUL_ROWS = HOST.instructions.rows
STREAMS = HOST.instructions.streams
ATTENTION_ROWS = 12 if LANES == 16 else 6  # as many as leave the sums in registers: AVX-512 has 32 and AVX2 has 16

# AMD's cores stream fastest when they prefetch into L1 (3). On Intel's, L2 (2) can wait for more lines at once.
PREFETCH_LOCALITY = 3 if HOST.name.startswith("znver") else 2

CACHE_LINE = 64
PAGE = 32  # tokens in a KV page
BLOCK = 256  # tokens whose softmax is taken together


def padded(outputs: int) -> int:
    """A matrix's outputs, rounded up to whole panels."""
    return outputs + -outputs % PANEL


def unsupported_reason() -> str | None:
    """Why the fused step cannot run on this machine, if it cannot."""
    if X86 and HOST.instructions.dot == "portable":
        return "the fused kernels need a CPU with AVX2, FMA and F16C"
    return None
