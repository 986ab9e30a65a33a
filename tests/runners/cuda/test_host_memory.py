"""Pages on their way between the device and the host's arena."""

import gc

import numpy as np
import torch

from tests.support.device import DEVICE, require_triton

require_triton()

from tests.support.kernels import kv_layout, normal, poisoned_pool
from warmchat.runners.hf.host_arena import HostArena


def test_a_page_leaves_without_its_tail_and_comes_back_the_same():
    pool = poisoned_pool(kv_layout(2, 2, 16, "float16"), 3)
    pool.pin_host_memory(2)
    pool.memory[1] = normal(pool.memory.shape[1], dtype="float16")
    pool.copy(1, 2)
    data = pool.export(2, 5)
    assert DEVICE == "cpu" or torch.from_numpy(data).is_pinned()
    pool.load(0, data)
    for half in (half for layer in pool.layers for half in layer):
        assert torch.equal(half[0, :, :5], half[1, :, :5]) and not half[0, :, 5:].any()


def test_a_slot_of_the_arena_is_lent_again_only_once_nothing_uses_it():
    arena = HostArena(64, 2, pin=DEVICE == "cuda")
    first, second, extra = arena.take(), arena.take(), arena.take()
    address, in_use = first.ctypes.data, torch.from_numpy(first)
    assert abs(second.ctypes.data - address) == 64 and not np.shares_memory(extra, second.base)
    del first
    assert arena.take().ctypes.data != address
    del in_use
    gc.collect()
    assert arena.take().ctypes.data == address
