"""Programmatic dependent launch, which hides the gap between one kernel and the next."""

import triton
import triton.language as tl


@triton.jit
def wait_for_inputs(EARLY_LAUNCH: tl.constexpr) -> None:
    """With an early launch, the kernel before this one may still be running. Until this call, read only weights."""
    if EARLY_LAUNCH:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
