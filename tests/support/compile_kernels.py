"""Compiles the kernel launches that real model shapes make, for GPUs that need not be here. Prints one line each."""

import json
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tests.support.formats import FORMATS, random_matrix
from tests.support.kernels import PLACE, kernel_step, kv_layout
from tests.support.models import tiny_config
from tests.support.random_weights import random_runner
from warmchat.runners.cuda import gpu
from warmchat.runners.cuda.matrix import upload
from warmchat.runners.cuda.ops import matmul
from warmchat.runners.cuda.ops.attention import latent_group
from warmchat.runners.cuda.sampler import DeviceSamples, rehearsal_draws
from warmchat.runners.hf.paged_attention import AttentionParams
from warmchat.runners.hf.pool import KVLayout, Pool
from warmchat.runners.interface import Segment

DECODE, EXTEND, PROMPT = 1, 64, 1024
QWEN_4 = {"head_dim": 256, "indexer_head_dim": 256, "indexer_n_heads": 4, "indexer_budget": 2048}


@contextmanager
def compiling_in_place_of_running(device):
    """Triton's own launch path does the rest, so each kernel is specialised as it would be on that GPU."""
    target, launch = GPUTarget("cuda", device.capability, 32), JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: device.capability,  # Triton keeps each device's kernels apart
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)

    def run(kernel, *arguments, warmup, **named):
        built = launch(kernel, *arguments, warmup=True, **named)
        print(json.dumps([built.metadata.target.arch, kernel.__name__, len(built.asm["cubin"]), built.metadata.shared]))

    with patch.object(JITFunction, "run", run), patch.object(gpu, "describe", lambda _: device):
        yield


def attend(tokens, heads, kv_heads, size, dtype, **params):
    layout = kv_layout(heads, kv_heads, size, dtype)
    step = kernel_step(layout, Pool(layout, 1), [Segment([0] * tokens, 0, [0] * 32)])
    qkv = torch.zeros(tokens, heads + 2 * kv_heads, size, dtype=getattr(torch, dtype))
    step.attention(*qkv.split([heads, kv_heads, kv_heads], 1), AttentionParams(0.1, **params))


def multiply(rows, kind, dtype, experts=0):
    dtype = getattr(torch, dtype)
    matrix, inputs = upload(random_matrix(FORMATS[kind], 256, 4096), PLACE, dtype), torch.zeros(rows, 4096, dtype=dtype)
    if experts:
        choices = torch.zeros(rows, 1, dtype=torch.int32)
        matmul.multiply_experts(inputs, matrix, None, matmul.Routing(experts, choices, None, choices, choices))
    else:
        matmul.multiply(inputs, matrix)


def step(architecture, tokens, dtype, **changes):
    runner = random_runner(tiny_config(architecture, **changes), "cpu", dtype)
    runner.open_cache(4 * runner.state_bytes)
    runner.switch("graphs", False)
    runner.submit([Segment([0] * tokens, 0, [0], read_only=True)])


def attend_to_latents(dtype, heads=20, rank=512, rotated=64):
    """GLM-4.7-Flash's shape, whose tile is also DeepSeek-V3's."""
    layout, zeros = KVLayout(), torch.empty(0, dtype=getattr(torch, dtype)).new_zeros
    layout.add(latent_group(heads), zeros(1, rotated), zeros(1, rank))
    attention = kernel_step(layout, Pool(layout, 1), [Segment([0], 0, [0])])
    attention.attend(0, zeros(1, heads, rotated), AttentionParams(0.1), latent_query=zeros(heads, 1, rank))


def largest_tiles(half):
    for size in (128, 256):  # Llama's and Gemma's
        attend(PROMPT, 16, 4, size, half)
    attend(DECODE, 16, 2, 512, half)  # Gemma 4's full attention
    attend_to_latents(half)
    attend(16, 2, 1, 256, "float32")  # the start-up check's miniature
    multiply(512, "8 bits", half)
    multiply(512, "6 bits with signed steps", half)  # two planes
    multiply(PROMPT, "float32", half, experts=2)


def every_kernel(half):
    for tokens in (DECODE, EXTEND):
        attend(tokens, 32, 8, 128, half)
    attend(DECODE, 64, 8, 64, half, window=128, softcap=50.0, sinks=torch.zeros(64))
    for rows, kind in (
        (1, "4 bits"),
        (1, "levels with steps"),
        (1, "5 bits with offsets"),
        (16, "4 bits"),
        (PROMPT, "4 bits"),
    ):
        multiply(rows, kind, half)
    step("qwen3_5_moe_text", 1, half)
    step("granitemoehybrid with experts", 3, half)
    step("deepseek_v3", 1, half)
    step("qwen4_text", 1, half, **QWEN_4, output_gate_type="sigmoid")
    with patch.object(torch.Tensor, "gather", lambda self, *_: self):  # no kernel has run, so its indices are garbage
        DeviceSamples(torch.zeros(2, 128256, dtype=getattr(torch, half)), rehearsal_draws(2, 128256, with_edits=False))


if __name__ == "__main__":
    for capability, shared_memory, wants_every_kernel in json.loads(sys.argv[1]):
        half = "bfloat16" if capability >= 80 else "float16"
        with compiling_in_place_of_running(gpu.Gpu(capability, 132, shared_memory)):
            largest_tiles(half)
            if wants_every_kernel:
                every_kernel(half)
