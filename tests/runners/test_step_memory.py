"""A step's work depends on its own sequences, and never on the size of the KV pool."""

import tracemalloc

import pytest
from torch.profiler import profile

from tests.support.models import open_runner, save_tiny_model
from warmchat.cache.types import StatePlan
from warmchat.runners.interface import Segment

SMALL_POOL, LARGE_POOL = 1 << 20, 64 << 20


def bytes_allocated_by_a_step(runner, pool_bytes):
    """torch's allocations, summed, and the peak of Python's and NumPy's."""
    runner.open_cache(pool_bytes + 4 * runner.state_bytes)
    runner.submit([Segment(list(range(5, 45)), 0, [0, 1], states=StatePlan(0, {40: 0}))]).collect()
    with profile(profile_memory=True) as recorded:
        tracemalloc.start()
        runner.submit([Segment([7], 40, [0, 1], states=StatePlan(0, {41: 0}))]).collect()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return peak + sum(max(0, event.self_cpu_memory_usage) for event in recorded.events())


@pytest.mark.parametrize(
    ("architecture", "precision", "kind"),
    [
        ("llama", "int8", "fused"),
        ("llama", "float32", "packed"),
        ("llama", "bfloat16", "packed"),
        ("gemma2", "float32", "packed"),
        ("qwen3_5_moe_text", "int8", "fused"),
        ("lfm2", "float32", "stock"),
        ("bloom", "float32", "stock"),
    ],
)
def test_a_step_allocates_no_more_with_a_larger_pool(tmp_path, architecture, precision, kind):
    save_tiny_model(tmp_path, architecture)
    runner = open_runner(tmp_path, precision)
    assert runner.name == kind
    small, large = (bytes_allocated_by_a_step(runner, size) for size in (SMALL_POOL, LARGE_POOL))
    assert 0 < large < small + (64 << 10)
