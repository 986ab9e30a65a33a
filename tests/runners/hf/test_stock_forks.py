import numpy as np
import pytest
import torch

from tests.support.engines import Driver
from tests.support.models import save_tiny_model
from warmchat.cache.types import CacheKey
from warmchat.runners.hf.stock import StockRunner
from warmchat.runners.interface import Segment


@pytest.mark.parametrize("architecture", ["bloom", "lfm2"])
def test_a_fork_shares_attention_kv_and_still_goes_its_own_way(tmp_path, architecture):
    runner = StockRunner(model := save_tiny_model(tmp_path, architecture), "cpu", "float32")
    cache, prompt = Driver(runner).cache, list(range(10, 30))
    allocation = cache.acquire(prompt, CacheKey(b"", "s"))
    runner.submit([Segment(prompt, 0, allocation.pages, prompt_length=20)])
    allocations = {8: allocation, 9: cache.fork(allocation, 20)}
    assert len({runner._slots[each.pages[0]].cache.layers[1].keys.data_ptr() for each in allocations.values()}) == 1
    for count in (1, 2):
        rows = runner.submit(
            [Segment([token], 19 + count, each.pages) for token, each in allocations.items()]
        ).collect()
        with torch.no_grad():
            cold = model(torch.tensor([prompt + [token] * count for token in allocations]), use_cache=False).logits
        np.testing.assert_allclose(rows, cold[:, -1], atol=2e-4)
