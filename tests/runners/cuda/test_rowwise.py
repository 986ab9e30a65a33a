"""Norms and RoPE against float64."""

import pytest
import torch

from tests.support.device import DTYPES, require_triton

require_triton()

from tests.support.kernels import close, kernel_step, kv_layout, normal, poisoned_pool
from warmchat.runners.cuda.ops.attention import HeadNorm
from warmchat.runners.cuda.ops.norms import Update, add_and_norm
from warmchat.runners.interface import Segment


def rms_normed(values, epsilon=1e-6):
    return values * (values.square().mean(-1, True) + epsilon).rsqrt()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("norms_update", "norms_sum"), [(False, True), (True, True), (True, False)])
def test_an_update_joins_the_residual_stream_as_in_float64(dtype, norms_update, norms_sum):
    residual, values = normal(2, 3, 200, dtype=dtype)
    update_gain, gain = (normal(200, dtype="float32") if is_on else None for is_on in (norms_update, norms_sum))
    total = residual.double() + 0.5 * (rms_normed(values.double()) * update_gain if norms_update else values.double())
    out = add_and_norm(residual, Update(values, update_gain, 0.5), gain, 1e-6)
    close(out, rms_normed(total) * gain if norms_sum else total, dtype)
    close(residual, total, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("norm", "half"), [(None, 12), ("head", 12), ("projection", 9), (None, 0)])
def test_heads_are_normed_rotated_and_written_to_their_slots(dtype, norm, half):
    layout, qkv = kv_layout(2, 1, 24, dtype), normal(4, 4 * 24, dtype=dtype)
    gains, angles = normal(3, 24, dtype="float32"), normal(4, half, dtype="float32")
    expected = qkv.double().view(4, 4, 24).clone()
    if norm:
        queries = rms_normed(expected[:, :2] if norm == "head" else expected[:, :2].flatten(1)).view(4, 2, 24)
        expected[:, :3] = torch.cat([queries, rms_normed(expected[:, 2:3])], 1) * gains
    low, high = expected[:, :3, :half], expected[:, :3, half : 2 * half]
    rotated = torch.complex(low, high) * torch.exp(1j * angles.double())[:, None]
    expected[:, :3, : 2 * half] = torch.cat([rotated.real, rotated.imag], -1)
    pool = poisoned_pool(layout, 3)
    step = kernel_step(layout, pool, [Segment([0] * 3, 30, [2, 0])])

    rotations = torch.cat([angles.cos(), angles.sin()], 1) if half else None
    query = step.rope_and_write_kv(1, qkv, 2, rotations, norm and HeadNorm(norm, gains, 1e-6))
    close(query, expected[:, :2], dtype)
    for pages, head in zip(pool.layers[1], (2, 3), strict=True):
        close(pages[[2, 2, 0], 0, [30, 31, 0]], expected[:3, head], dtype)
    assert (~pool.memory.isnan()).sum() == 3 * 2 * 24
