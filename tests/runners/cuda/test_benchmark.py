from tests.measure import gpu
from tests.support.device import require_triton


def test_the_gpu_benchmark_runs_every_measure_on_a_tiny_model():
    require_triton()
    results = gpu.measure(gpu.TINY)
    assert len(results) == 12 and all(value > 0 for value in results.values()), results
