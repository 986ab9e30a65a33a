"""Compiles every kernel launch that real model shapes make, for GPUs that need not be here. Prints one line each."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from warmchat.runners.cuda import ops
from warmchat.runners.cuda.layout import Planner
from warmchat.runners.cuda.sampler import DeviceSamples
from warmchat.runners.hf.paged_attention import AttentionParams
from warmchat.runners.hf.pool import KVLayout, Pool
from warmchat.runners.interface import Segment
from warmchat.sampling.params import SamplingParams

DECODE, EXTEND, PROMPT = 1, 64, 2048


def compile_in_place_of_running(capability):
    """Triton's own launch path does the rest, so each kernel is specialised as it would be on that GPU."""
    target, launch = GPUTarget("cuda", capability, 32), JITFunction.run
    asked = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0, "get_current_target": lambda: target}
    triton.runtime.driver.set_active(SimpleNamespace(**asked))

    def run(kernel, *arguments, warmup, **named):
        built = launch(kernel, *arguments, warmup=True, **named)
        print(json.dumps([kernel.__name__, len(built.asm["cubin"]), built.metadata.shared]))

    JITFunction.run = run


def attend(rows, heads, kv_heads, size, dtype, fused, norm=None, rotated=None, **params):
    kv_layout, example = KVLayout(), torch.zeros(1, kv_heads, size, dtype=dtype)
    kv_layout.layer(0, example, example, example)
    planner, batch = (
        Planner(heads // kv_heads, kv_heads, 132, size * dtype.itemsize),
        [Segment([0] * rows, 0, [0] * 64)],
    )
    bucket = planner.bucket_for(batch) or planner.exact(batch)
    step = ops.KernelAttention(
        Pool(kv_layout, 1), bucket, bucket.fields(torch.from_numpy(np.zeros(bucket.length(64), np.int32)))
    )
    qkv = torch.zeros(rows, heads + 2 * kv_heads, size, dtype=dtype)
    if fused:
        rotations = torch.zeros(rows, rotated) if rotated else None
        head_norm = norm and ops.HeadNorm(norm, torch.zeros(heads + kv_heads, size))
        query = step.rope_and_write_kv(0, qkv.flatten(1), rotations, head_norm, 1e-5)
        step.attend(0, query, AttentionParams(0.1))
    else:
        step.attention(*qkv.split([heads, kv_heads, kv_heads], 1), AttentionParams(0.1, **params))


def main(capability):
    compile_in_place_of_running(capability)
    half = torch.bfloat16
    for rows in (DECODE, EXTEND, PROMPT):
        attend(rows, 32, 8, 128, half, fused=True, rotated=128)  # Llama 3.1 8B
    attend(DECODE, 32, 8, 128, half, fused=True, norm="head", rotated=96)  # Qwen3's norm, and Phi-4's partial RoPE
    attend(DECODE, 32, 8, 128, half, fused=True, norm="projection")  # OLMo's norm, and a SmolLM3 layer without RoPE
    attend(PROMPT, 16, 8, 256, half, fused=False, window=4096, softcap=50.0)  # Gemma 2
    attend(DECODE, 64, 8, 64, torch.float16, fused=False, window=128, sinks=torch.zeros(64, dtype=half))  # gpt-oss
    for size in (128, 256):  # the start-up check's miniature, which is in float32
        attend(16, 2, 1, size, torch.float32, fused=True, rotated=size)
    hidden = torch.zeros(2, 4096, dtype=half)
    gain = torch.zeros(4096)
    ops.add_and_norm(hidden, ops.Update(hidden), gain, 1e-5)
    ops.add_and_norm(hidden, ops.Update(hidden, gain), None, 1e-5)
    for activation in ("silu", "gelu_tanh"):
        ops.gate(torch.zeros(2, 2 * 14336, dtype=half), activation)
    torch.Tensor.gather = lambda self, *_: self  # no kernel has run, so its indices are garbage
    DeviceSamples(torch.zeros(2, 128256, dtype=half), [(SamplingParams(), 0)] * 2)


if __name__ == "__main__":
    main(int(sys.argv[1]))
