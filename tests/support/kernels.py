"""Inputs for the Triton kernels, and the comparison of their results with float64."""

from dataclasses import replace

import numpy as np
import torch

from tests.support.device import DEVICE, ERROR
from warmchat.runners.batch import flatten
from warmchat.runners.cuda import gpu
from warmchat.runners.cuda.layout import Planner
from warmchat.runners.cuda.ops.attention import KernelAttention
from warmchat.runners.hf.pool import PAGE, KVLayout, Pool

PLACE = torch.empty(0, device=DEVICE).device


def normal(*shape, dtype):
    return torch.randn(*shape).to(DEVICE, getattr(torch, dtype))


def close(actual, expected, dtype):
    torch.testing.assert_close(actual.double().cpu(), expected.double().cpu(), atol=ERROR[dtype], rtol=ERROR[dtype])


def kv_layout(heads, kv_heads, size, dtype):
    """Of two layers, so that pages have a stride."""
    layout, example = KVLayout(), normal(kv_heads, size, dtype=dtype)
    for _ in range(2):
        layout.add(heads, example, example)
    return layout


def poisoned_pool(layout, pages):
    """A read of any slot that was not written gives NaN."""
    pool = Pool(layout, pages)
    pool.memory.fill_(torch.nan)
    return pool


def fill_pages(parts, pages, states):
    """Each of `states` is `[position, KV head, size]`."""
    for part, own in zip(parts, states, strict=True):
        part[[pages[at // PAGE] for at in range(len(own))], :, [at % PAGE for at in range(len(own))]] = own


def planned(planner, batch, *, as_graph=True):
    bucket = (as_graph and planner.bucket_for(batch)) or planner.exact(batch)
    array = np.empty(bucket.length(sum(len(segment.pages) for segment in batch)), np.int32)
    planner.fill(bucket, flatten(batch, PAGE), array)
    return bucket, array


def kernel_step(layout, pool, batch, *, as_graph=True, sparsity=None, least_sms=1):
    """Its next call is for the second layer. With more processors, histories are split more finely."""
    device = gpu.describe(PLACE)
    device = replace(device, sm_count=max(device.sm_count, least_sms))
    bucket, array = planned(Planner.for_layers(device, layout, sparsity), batch, as_graph=as_graph)
    return KernelAttention(pool, bucket, bucket.fields(torch.from_numpy(array).to(DEVICE)), calls=1)
